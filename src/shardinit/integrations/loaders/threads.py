"""A recording sees only its own thread, so a loader's workers must run on that one."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, TypeVar

from shardinit._torch import patched

T = TypeVar("T")


class _AtOnce(Executor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future


def without_threads(module: ModuleType) -> AbstractContextManager[object]:
    """Make the `ThreadPoolExecutor` that `module` has imported run each job as it is submitted."""
    return patched(module, "ThreadPoolExecutor", lambda *args, **kwargs: _AtOnce())
