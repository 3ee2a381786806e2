"""The source of all lazy tensors in files. It reads in the files' order, in bounded memory.

Workers only fetch and hash bytes. Ops on tensors run on the caller's thread, and so on its stream.
"""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from operator import methodcaller
from typing import Self

import torch

from shardinit.sources import LazyTensor, Progress, Read, Reader, Source, Tally, TensorWindow
from shardinit.storage.buffers import Buffer, Ring, memory_at
from shardinit.storage.files import File
from shardinit.storage.stored import (
    LARGE_BUFFER_BYTES,
    LARGE_STREAMS,
    SMALL_BUFFER_BYTES,
    Index,
    InFiles,
    Request,
)
from shardinit.storage.workers import Workers

_SPARE_BUFFERS = 8  # on their way to a GPU
_MAX_QUEUED = 4096  # requests

_TallyAt = Mapping[InFiles, Tally]  # for the locations whose reads are hashed


def in_files(
    key: str, shape: Index, dtype: torch.dtype, location: InFiles, stamp: bytes
) -> LazyTensor:
    """Return the lazy tensor whose elements lie at `location`."""
    return LazyTensor(key, shape, dtype, _FILES, location, stamp)


@dataclass(frozen=True)
class _Files(Source):
    """All instances are equal, so that the reads of all files form one batch."""

    def read_many(self, reads: Sequence[Read], reader: Reader, progress: Progress) -> None:
        tallies = {read.tensor.location: tally for read in reads if (tally := reader.tally(read))}
        reader.resource(_FileReader).read(reads, progress, tallies)

    def prefetch(self, windows: Sequence[TensorWindow], reader: Reader) -> None:
        """Have the system fetch the bytes into its page cache, all at once."""
        reads = [
            Read(tensor, torch.empty(window.shape, device="meta"), window.offsets)
            for tensor, window in windows
        ]
        for request in reader.resource(_FileReader).requests_for(reads, {}):
            for start in request.starts:
                request.file.prefetch(start, request.length)


_FILES = _Files()


class _FileReader:
    """The threads and buffers of one `Reader`. On exit, it checks the files it read for changes."""

    def __init__(self) -> None:
        self._files: dict[File, None] = {}
        self._workers = Workers()
        counts = {
            SMALL_BUFFER_BYTES: self._workers.streams + _SPARE_BUFFERS,
            LARGE_BUFFER_BYTES: LARGE_STREAMS,
        }
        self._rings = {
            (nbytes, is_pinned): Ring(count, nbytes, is_pinned=is_pinned)
            for nbytes, count in counts.items()
            for is_pinned in (False, True)
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._workers:
            if kind is None:
                self._workers.parallel_map(methodcaller("check_unchanged"), list(self._files))

    def requests_for(self, reads: Sequence[Read], tallies: _TallyAt) -> Iterator[Request]:
        """Yield the requests that serve `reads`, in the order of the files."""
        windows = [each for tensor, out, at in reads for each in tensor.location.windows(out, at)]
        windows.sort(key=lambda window: window.location.position)
        if unknown := {each.location: None for each in windows if not each.location.is_located}:
            self._workers.parallel_map(methodcaller("located"), list(unknown))
        for location, out, offsets in windows:
            yield from location.located().requests(out, offsets, tallies.get(location))

    def read(self, reads: Sequence[Read], progress: Progress, tallies: _TallyAt) -> None:
        """Fetch bytes straight into place where they fit as they are, and else through a buffer."""
        streams = self._workers.streams
        direct: deque[Request] = deque()
        buffered: deque[tuple[Request, Buffer, Future[None]]] = deque()

        def deliver_oldest() -> None:
            request, buffer, fetched = buffered.popleft()
            fetched.result()
            buffer.deliver(request)
            self._ring_for(request).give_back(buffer)
            progress(request.out.nbytes)

        try:
            for request in self.requests_for(reads, tallies):
                self._files[request.file] = None
                if request.address is not None:
                    direct.append(request)
                    if len(direct) >= _MAX_QUEUED:
                        self._fetch_into_place(direct, progress)
                    continue
                ring = self._ring_for(request)
                while buffered and (
                    len(buffered) >= streams or not ring.has_buffer or buffered[0][2].done()
                ):
                    deliver_oldest()
                buffer = ring.take()
                buffered.append((request, buffer, self._workers.submit(buffer.fetch, request)))
            while buffered:
                deliver_oldest()
            self._fetch_into_place(direct, progress)
        finally:
            wait([fetched for _, _, fetched in buffered])

    def _ring_for(self, request: Request) -> Ring:
        is_small = request.nbytes <= SMALL_BUFFER_BYTES
        nbytes = SMALL_BUFFER_BYTES if is_small else LARGE_BUFFER_BYTES
        return self._rings[nbytes, request.out.is_cuda]

    def _fetch_into_place(self, requests: deque[Request], progress: Progress) -> None:
        reporting = threading.Lock()

        def fetch(request: Request) -> None:
            assert request.address is not None
            request.fetch_into(memory_at(request.address, request.nbytes))
            with reporting:
                progress(request.nbytes)

        # A read from the page cache is a copy, so it gets as many threads as torch's copies do.
        self._workers.drain(fetch, requests, threads=torch.get_num_threads())
