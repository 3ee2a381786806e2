"""Patch a library for one recording, whether it is imported before that or during it."""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from shardinit._torch import (
    is_mode_active,
    locked,
    rerouted_on_all_threads,
    undoing,
    wrapped_on_all_threads,
)
from shardinit.recording import Recorder, current_recording
from shardinit.turns import running_alone

Patch = Callable[[ModuleType], AbstractContextManager[object]]

NO_DEVICE_MAP = "Leave it out: shard the model, and materialize puts each shard on its device."
NO_QUANTISER = "Load weights that are not quantised, and quantise the model after materialize."


class _Thread(threading.local):
    def __init__(self) -> None:
        self.patched: set[str] = set()  # a block inside another one needs no patches of its own


_THREAD = _Thread()
_LOCK = threading.RLock()
_AWAITED: dict[ExitStack, tuple[str, Patch]] = {}  # by all threads, as any may do the import


def once_imported(name: str, patch: Patch) -> AbstractContextManager[object]:
    """Enter `patch(module)` now, or when any thread imports the module `name`."""
    return nullcontext() if name in _THREAD.patched else _once_imported(name, patch)


@contextmanager
def _once_imported(name: str, patch: Patch) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(undoing(lambda: _THREAD.patched.discard(name)))
        _THREAD.patched.add(name)
        if name not in sys.modules:
            stack.enter_context(once_imported("importlib.machinery", _noticing_imports))
            later = stack.enter_context(ExitStack())
            stack.enter_context(undoing(lambda: locked(_LOCK, lambda: _AWAITED.pop(later, None))))
            _AWAITED[later] = name, patch
        if sys.modules.get(name) is not None:  # another thread may be in the middle of the import
            stack.enter_context(patch(importlib.import_module(name)))
        yield


@contextmanager
def _noticing_imports(machinery: ModuleType) -> Iterator[None]:
    def apply(module: ModuleType) -> None:
        for stack, (name, patch) in list(_AWAITED.items()):
            if name == module.__name__:
                stack.enter_context(patch(module))

    def exec_module(original: Callable[..., None], loader: object, module: ModuleType) -> None:
        original(loader, module)
        if any(name == module.__name__ for name, _ in list(_AWAITED.values())):
            locked(_LOCK, lambda: apply(module))

    with wrapped_on_all_threads(machinery.SourceFileLoader, "exec_module", exec_module):
        yield


@contextmanager
def gate(function: Callable[..., Any], around: Callable[..., Any]) -> Iterator[None]:
    """Turn each recorded call of `function` into `around(original, *args, **kwargs)`.

    That holds for references that were taken earlier, as in `defer(Model.from_pretrained, name)`.
    """

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_mode_active(Recorder):
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)  # other threads, and our own readers

    if (plain := _undecorated(getattr(function, "__func__", function))) is None:
        yield
        return
    with rerouted_on_all_threads(plain, call):
        yield


def alone(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For the gate of a function that changes the whole process while it runs."""
    with running_alone():
        return original(*args, **kwargs)


@functools.cache  # taken before any thread has patched it
def _undecorated(function: Callable[..., Any]) -> FunctionType | None:
    """None if someone else's patch hides the function. The loader then reads as it always does."""

    def is_plain(each: object) -> bool:
        return isinstance(each, FunctionType) and each.__closure__ is None

    found = inspect.unwrap(function, stop=is_plain)
    return found if is_plain(found) else None


def refuse(message: str) -> NoReturn:
    """Raise a `RecordingError`, which the loader cannot swallow."""
    current_recording().refuse(message)


def refuse_options(options: Mapping[str, object], advice: Mapping[str, str]) -> None:
    """Refuse the first of the options of `from_pretrained` that is set, and is in `advice`."""
    for name, text in advice.items():
        if options.get(name) is not None and options[name] is not False:
            refuse(f"from_pretrained({name}=...) cannot be deferred. {text}")
