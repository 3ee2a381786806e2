"""Refuse writes from a constructor's worker threads, which its recording cannot see.

They are not recorded either, since the order of their draws would decide the values.
"""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardinit._torch import is_initialiser, patched, undoing
from shardinit.recording.histories import StorageHistories
from shardinit.recording.writes import written_by
from shardinit.turns import as_worker

# The methods by which a `multiprocessing.pool.ThreadPool` takes jobs. `apply` calls the first.
_POOL_METHODS = "apply_async map map_async starmap starmap_async imap imap_unordered"


class _Worker(TorchFunctionMode):
    def __init__(self, histories: StorageHistories, has_ended: Callable[[], bool]) -> None:
        super().__init__()
        self.histories, self.has_ended = histories, has_ended

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        written = written_by(getattr(func, "__name__", ""), args, kwargs)
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        is_skipping = func == Tensor.is_meta.__get__ and caller and is_initialiser(caller)  # type: ignore[attr-defined]
        if is_skipping or func == Tensor.data.__set__:  # type: ignore[attr-defined]
            written = [args[0]]
        if not self.has_ended() and any(self.histories.storage_of(t) is not None for t in written):
            self.histories.refuse(
                "another thread writes to a tensor that defer is recording. Do this on the "
                "constructor's own thread: under defer it takes no time."
            )
        return func(*args, **kwargs)


@contextlib.contextmanager
def watching_workers(histories: StorageHistories) -> Iterator[None]:
    """Watch the threads that this one starts, and the jobs that it gives to any thread pool."""
    has_ended = False

    def end() -> None:
        nonlocal has_ended
        has_ended = True

    def watched(job: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            with _Worker(histories, lambda: has_ended):
                return job(*args, **kwargs)

        return as_worker(run)

    def start(thread: threading.Thread) -> None:
        thread.run = watched(thread.run)  # type: ignore[method-assign]
        own_start(thread)

    def submit(pool: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        with patched(threading.Thread, "start", own_start):  # a pool's threads outlive the job
            return own_submit(pool, watched(job), *args, **kwargs)

    def pool_method(original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda pool, func, *args, **kwargs: original(pool, watched(func), *args, **kwargs)

    with (
        undoing(end),
        contextlib.ExitStack() as patches,
        patched(threading.Thread, "start", start) as own_start,
        patched(ThreadPoolExecutor, "submit", submit) as own_submit,
    ):
        if pools := sys.modules.get("multiprocessing.pool"):  # or else there is no older pool
            for name in _POOL_METHODS.split():
                method = pool_method(getattr(pools.Pool, name))
                patches.enter_context(patched(pools.ThreadPool, name, method))
        yield
