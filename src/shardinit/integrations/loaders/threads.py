"""Loaders and threads: their workers run on the recording's, and their patches wait for others."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any, TypeVar

from shardinit._torch import patched
from shardinit.integrations.loaders.gates import gate, once_imported
from shardinit.turns import running_alone

T = TypeVar("T")


# Context managers that change the whole process, by module. Older releases lack some of them.
_PROCESS_WIDE = {
    "accelerate.big_modeling": ["init_on_device"],
    "peft.utils.integrations": ["init_empty_weights"],
    "transformers.initialization": [
        "guard_torch_init_functions",
        "no_init_weights",
        "no_tie_weights",
    ],
}


@contextmanager
def running_contexts_alone() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _PROCESS_WIDE:
            stack.enter_context(once_imported(name, _gate_contexts))
        yield


@contextmanager
def _gate_contexts(module: ModuleType) -> Iterator[None]:
    with ExitStack() as stack:
        for name in vars(module).keys() & _PROCESS_WIDE[module.__name__]:
            stack.enter_context(gate(getattr(module, name), _alone_inside))
        yield


def _alone_inside(
    generator: Callable[..., Iterator[T]], /, *args: Any, **kwargs: Any
) -> Iterator[T]:
    with running_alone():
        yield from generator(*args, **kwargs)


class _AtOnce(Executor):
    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*args, **kwargs))
        return future


def without_threads(module: ModuleType) -> AbstractContextManager[object]:
    """Make the `ThreadPoolExecutor` that `module` has imported run each job as it is submitted."""
    return patched(module, "ThreadPoolExecutor", lambda *args, **kwargs: _AtOnce())
