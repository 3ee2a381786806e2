"""Loaders and threads: run a loader while no other thread records, and without its own workers."""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from shardinit._torch import patched
from shardinit.internals import Target
from shardinit.turns import running_alone

T = TypeVar("T")


def alone(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The gate of a function that changes the whole process while it runs."""
    with running_alone():
        return original(*args, **kwargs)


def alone_inside(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The gate of a context manager that changes the whole process until it is left."""
    is_generator = inspect.isgeneratorfunction(original)  # behind `contextlib.contextmanager`
    make = contextmanager(original) if is_generator else original

    def block() -> Iterator[Any]:
        with running_alone(), make(*args, **kwargs) as value:
            yield value

    return block() if is_generator else contextmanager(block)()


class _AtOnce(Executor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future


def without_threads(pool: Target) -> AbstractContextManager[object]:
    """Make `pool`, a module's `ThreadPoolExecutor`, run each job as it is submitted."""
    return patched(*pool.place(), lambda *args, **kwargs: _AtOnce())
