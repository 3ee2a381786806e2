"""Run reads side by side, in bounded memory and in the order of the files.

Threads only fetch bytes. Every op on a tensor runs on the caller's thread, and so on its stream.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from operator import methodcaller
from typing import TypeVar

import torch

from shardinit.checkpoint.buffers import Buffer, Ring, memory_at
from shardinit.checkpoint.files import File
from shardinit.checkpoint.stored import Request, WindowRead
from shardinit.layout import Ranks

T = TypeVar("T")
R = TypeVar("R")

STREAMS = 32  # requests in flight
_SPARE_BUFFERS = 8  # on their way to a GPU
_MAX_QUEUED = 4096
_LEAST_WAIT = 30e-6  # seconds. A fast SSD takes longer to answer.

_current: ContextVar["Reads | None"] = ContextVar("reads", default=None)
_may_wait: ContextVar[Collection[int]] = ContextVar("may_wait", default=())


class _Wait:
    """Tells whether this thread has waited for storage since it made this object."""

    def __init__(self) -> None:
        self._start, self._busy = time.perf_counter(), time.thread_time()

    def is_long(self) -> bool:
        passed = time.perf_counter() - self._start
        return passed - (time.thread_time() - self._busy) > max(_LEAST_WAIT, passed / 4)


def side_by_side(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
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


def requests_for(windows: Sequence[WindowRead]) -> Iterator[Request]:
    unknown = {window.source: None for window in windows if not window.source.is_located}
    side_by_side(methodcaller("located"), list(unknown))
    for source, out, offsets in windows:
        yield from source.located().requests(out, offsets)


class Reads:
    """The reads of one block, which share threads and buffers.

    Files are checked for changes once, at its end: on a shared file system, that asks a server.
    """

    def __init__(self, on_read: Callable[[int], object] = lambda count: None) -> None:
        self.queued_bytes = 0  # so far. `on_read` is told of these as they arrive, on any thread.
        self._on_read = on_read
        self._has_waited = False
        self._queue: list[WindowRead] = []
        self._files: dict[File, None] = {}
        self._pool = ThreadPoolExecutor(STREAMS, "shardinit-read")
        self._rings = {
            is_pinned: Ring(STREAMS + _SPARE_BUFFERS, is_pinned=is_pinned)
            for is_pinned in (False, True)
        }

    def __enter__(self) -> "Reads":
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self.finish()
                side_by_side(methodcaller("check_unchanged"), list(self._files))
        finally:
            _current.reset(self._token)
            self._pool.shutdown(cancel_futures=True)

    def add(self, windows: Iterable[WindowRead]) -> None:
        now, storages = [], _may_wait.get()
        for window in windows:
            if storages and window.out.untyped_storage().data_ptr() in storages:
                self._queue.append(window)
                self.queued_bytes += window.out.nbytes
            else:
                now.append(window)
        if now:
            self._run(now, lambda count: None)
        if len(self._queue) >= _MAX_QUEUED:
            self.finish()

    def finish(self) -> None:
        """Make the reads that were queued."""
        queue, self._queue = self._queue, []
        queue.sort(key=lambda window: window.source.position)
        self._run(queue, self._on_read)

    def _run(self, windows: list[WindowRead], on_read: Callable[[int], object]) -> None:
        direct: deque[Request] = deque()
        staged: deque[tuple[Request, Buffer, Future[None]]] = deque()

        def deliver_oldest() -> None:
            request, buffer, fetched = staged.popleft()
            fetched.result()
            buffer.deliver(request)
            self._rings[request.out.is_cuda].give_back(buffer)
            on_read(request.out.nbytes)

        try:
            for request in requests_for(windows):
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

    def _fetch_all(self, requests: deque[Request], on_read: Callable[[int], object]) -> None:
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


@contextlib.contextmanager
def queueing_into(storages: Collection[int]) -> Iterator[None]:
    """Within `Reads`, let reads into the storages at these addresses wait for its `finish`.

    Nothing may read those storages until then, or write twice to an element.
    """
    token = _may_wait.set(storages)
    try:
        yield
    finally:
        _may_wait.reset(token)


def read_windows(windows: Iterable[WindowRead]) -> None:
    if reads := _current.get():
        reads.add(windows)
    else:
        with Reads() as reads:
            reads.add(windows)
