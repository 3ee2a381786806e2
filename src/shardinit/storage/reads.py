"""Run reads side by side, in bounded memory and in the order of the files.

Threads only fetch bytes. Every op on a tensor runs on the caller's thread, and so on its stream.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from operator import methodcaller
from typing import Self, TypeVar

import torch

from shardinit.ranks import Ranks
from shardinit.sources import LazyTensor, Progress, Read, Reader, Source, TensorWindow
from shardinit.storage.buffers import Buffer, Ring, memory_at
from shardinit.storage.files import File
from shardinit.storage.stored import Index, InFiles, Request, WindowRead

T = TypeVar("T")
R = TypeVar("R")

STREAMS = 32  # requests in flight
_SPARE_BUFFERS = 8  # on their way to a GPU
_MAX_QUEUED = 4096
_LEAST_WAIT = 30e-6  # seconds. A fast SSD takes longer to answer.


class _Wait:
    """Tells whether this thread has waited for storage since it made this object."""

    def __init__(self) -> None:
        self._start, self._busy = time.perf_counter(), time.thread_time()

    def is_long(self) -> bool:
        passed = time.perf_counter() - self._start
        return passed - (time.thread_time() - self._busy) > max(_LEAST_WAIT, passed / 4)


def parallel_map(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`work` on each item, in threads once one has waited for storage.

    Each rank starts at another item, so that a thousand do not all ask for the same file at once.
    """
    order = deque(range(len(items)))
    order.rotate(-Ranks.global_rank())
    results = {}
    while order:
        waiting, number = _Wait(), order.popleft()
        results[number] = work(items[number])
        if waiting.is_long():
            break
    with ThreadPoolExecutor(STREAMS, "shardinit-read") as pool:
        results.update(zip(order, pool.map(work, [items[n] for n in order]), strict=True))
    return [results[number] for number in range(len(items))]


def in_files(
    key: str, shape: Index, dtype: torch.dtype, location: InFiles, stamp: bytes
) -> LazyTensor:
    """Return the lazy tensor whose elements lie at `location`."""
    return LazyTensor(key, shape, dtype, _Files(), location, stamp)


@dataclass(frozen=True)
class _Files(Source):
    """The source of every tensor in files, so that one batch keeps all the streams busy."""

    def read_many(self, reads: Sequence[Read], reader: Reader, progress: Progress) -> None:
        reader.resource(_ReadPool).run(_requests_for(reads), progress)

    def prefetch(self, windows: Sequence[TensorWindow], reader: Reader) -> None:
        """Have the system fetch the bytes into its page cache, all at once."""
        reads = [
            Read(tensor, torch.empty(window.shape, device="meta"), window.offsets)
            for tensor, window in windows
        ]
        for request in _requests_for(reads):
            for start in request.starts:
                request.file.expect(start, request.length)


def _requests_for(reads: Sequence[Read]) -> Iterator[Request]:
    """Yield the requests that serve `reads`, in the order of the files."""
    windows: list[WindowRead] = [
        window for tensor, out, offsets in reads for window in tensor.location.windows(out, offsets)
    ]
    windows.sort(key=lambda window: window.source.position)
    if unknown := {window.source: None for window in windows if not window.source.is_located}:
        parallel_map(methodcaller("located"), list(unknown))
    for source, out, offsets in windows:
        yield from source.located().requests(out, offsets)


class _ReadPool:
    """The threads and buffers of one `Reader`. On exit, it checks its files for changes."""

    def __init__(self) -> None:
        self._has_waited = False
        self._files: dict[File, None] = {}
        self._pool = ThreadPoolExecutor(STREAMS, "shardinit-read")
        self._rings = {
            is_pinned: Ring(STREAMS + _SPARE_BUFFERS, is_pinned=is_pinned)
            for is_pinned in (False, True)
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        if kind is None:
            parallel_map(methodcaller("check_unchanged"), list(self._files))

    def run(self, requests: Iterable[Request], on_read: Progress) -> None:
        direct: deque[Request] = deque()
        staged: deque[tuple[Request, Buffer, Future[None]]] = deque()

        def deliver_oldest() -> None:
            request, buffer, fetched = staged.popleft()
            fetched.result()
            buffer.deliver(request)
            self._rings[request.out.is_cuda].give_back(buffer)
            on_read(request.out.nbytes)

        try:
            for request in requests:
                self._files[request.file] = None
                if request.address is not None:
                    direct.append(request)
                    if len(direct) >= _MAX_QUEUED:
                        self._fetch_all(direct, on_read)
                    continue
                while staged and (len(staged) >= STREAMS or staged[0][2].done()):
                    deliver_oldest()
                buffer = self._rings[request.out.is_cuda].take()
                staged.append((request, buffer, self._pool.submit(_stage, request, buffer)))
            while staged:
                deliver_oldest()
            self._fetch_all(direct, on_read)
        finally:
            wait([fetched for _, _, fetched in staged])

    def _fetch_all(self, requests: deque[Request], on_read: Progress) -> None:
        """Threads help themselves: a future for each request costs more than a cached read.

        A cached read is a copy, so it gets torch's number of threads. All the streams start once a
        request has waited for storage.
        """
        reporting = threading.Lock()
        helpers: list[Future[None]] = []

        def fetch(request: Request) -> None:
            assert request.address is not None
            request.fetch_into(memory_at(request.address, request.nbytes))
            with reporting:
                on_read(request.nbytes)

        def work() -> None:
            try:
                while request := _next(requests):
                    fetch(request)
            finally:
                requests.clear()  # after an error or Ctrl-C, the others stop too

        try:
            while request := _next(requests):
                streams = STREAMS if self._has_waited else min(STREAMS, torch.get_num_threads())
                while len(helpers) < min(streams - 1, len(requests)):  # this thread works too
                    helpers.append(self._pool.submit(work))
                waiting = _Wait()
                fetch(request)
                self._has_waited |= waiting.is_long()
        finally:
            requests.clear()
            wait(helpers)
        for helper in helpers:
            helper.result()


def _next(requests: deque[Request]) -> Request | None:
    try:
        return requests.popleft()
    except IndexError:
        return None


def _stage(request: Request, buffer: Buffer) -> None:
    request.fetch_into(memory_at(buffer.memory.data_ptr(), request.nbytes))
