"""The pool of threads that fetches bytes: headers, windows of tensors and the versions of files."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from shardinit.ranks import Ranks

T = TypeVar("T")
R = TypeVar("R")

STREAMS = 32  # requests in flight
_LEAST_WAIT = 30e-6  # seconds. A fast SSD takes longer to answer.


class Workers(ThreadPoolExecutor):
    """Up to `STREAMS` threads. Most start only once a call has waited for storage."""

    def __init__(self) -> None:
        self.streams = STREAMS
        super().__init__(self.streams, "shardinit-read")
        self._has_waited = False

    def drain(self, work: Callable[[T], object], queue: deque[T], *, threads: int = 1) -> None:
        """Call `work` on each item of `queue`, which is left empty, also after an error.

        Workers and the caller pull items from the shared queue, because a future for each item
        costs more than a read from the page cache. Only `threads` of them work until a call waits.
        """
        threads = min(threads, self.streams)
        helpers: list[Future[None]] = []

        def work_on_next() -> None:
            try:
                item = queue.popleft()
            except IndexError:  # another thread took the last one
                return
            work(item)

        def work_on_all() -> None:
            try:
                while queue:
                    work_on_next()
            finally:
                queue.clear()  # after an error, the other threads stop too

        try:
            while queue:
                wanted = self.streams if self._has_waited else threads
                if missing := wanted - 1 - len(helpers):  # the caller works too
                    for _ in range(min(missing, len(queue) - 1)):
                        helpers.append(self.submit(work_on_all))
                start, busy = time.perf_counter(), time.thread_time()
                work_on_next()
                passed, busy = time.perf_counter() - start, time.thread_time() - busy
                self._has_waited |= passed - busy > max(_LEAST_WAIT, passed / 4)
        finally:
            queue.clear()
            wait(helpers)
        for helper in helpers:
            helper.result()

    def parallel_map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return `[work(item) for item in items]`, with calls that wait for storage overlapped.

        Each rank starts at another item, so that a thousand do not ask for the same file at once.
        """
        results: dict[int, R] = {}

        def keep(number: int) -> None:
            results[number] = work(items[number])

        numbers = deque(range(len(items)))
        numbers.rotate(-Ranks.global_rank())
        self.drain(keep, numbers)
        return [results[number] for number in range(len(items))]


def parallel_map(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Run `Workers.parallel_map` in a pool that ends with the call."""
    with Workers() as workers:
        return workers.parallel_map(work, items)
