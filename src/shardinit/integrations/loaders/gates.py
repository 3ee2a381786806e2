"""Patch a library for one recording, whether it is imported before that or during it."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from shardinit._torch import is_mode_active, patched, rerouted
from shardinit.recording import Recorder, current_recording

Patch = Callable[[ModuleType], AbstractContextManager[object]]

NO_DEVICE_MAP = "Leave it out: shard the model, and materialize puts each shard on its device."
NO_QUANTISER = "Load weights that are not quantised, and quantise the model after materialize."


class _Thread(threading.local):
    def __init__(self) -> None:
        self.patched: set[str] = set()  # a block inside another one needs no patches of its own
        self.awaited: dict[str, Callable[[ModuleType], object]] = {}


_THREAD = _Thread()


def once_imported(name: str, patch: Patch) -> AbstractContextManager[object]:
    """Enter `patch(module)` now, or when the block imports the module `name`."""
    return nullcontext() if name in _THREAD.patched else _once_imported(name, patch)


@contextmanager
def _once_imported(name: str, patch: Patch) -> Iterator[None]:
    with ExitStack() as stack:
        _THREAD.patched.add(name)
        stack.callback(_THREAD.patched.remove, name)
        if (module := sys.modules.get(name)) is not None:
            stack.enter_context(patch(module))
        else:
            if not _THREAD.awaited:
                stack.enter_context(_noticing_imports())
            _THREAD.awaited[name] = lambda module: stack.enter_context(patch(module))
            stack.callback(_THREAD.awaited.pop, name)
        yield


@contextmanager
def _noticing_imports() -> Iterator[None]:
    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        original(loader, module)
        if apply := _THREAD.awaited.get(module.__name__):
            apply(module)

    with patched(SourceFileLoader, "exec_module", exec_module) as original:
        yield


@contextmanager
def gate(function: Callable[..., Any], around: Callable[..., Any]) -> Iterator[None]:
    """Turn each recorded call of `function` into `around(original, *args, **kwargs)`.

    That holds for references that were taken earlier, as in `defer(Model.from_pretrained, name)`.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_mode_active(Recorder):
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)  # our own readers, which pause the recording

    if (plain := _undecorated(getattr(function, "__func__", function))) is None:
        yield
        return
    with rerouted(plain, call) as original:
        yield


@functools.cache  # taken before any thread has patched it
def _undecorated(function: Callable[..., Any]) -> FunctionType | None:
    """None if someone else's patch hides the function. The loader then reads as it always does."""

    def is_plain(each: object) -> bool:
        return isinstance(each, FunctionType) and each.__closure__ is None

    found = inspect.unwrap(function, stop=is_plain)
    return found if is_plain(found) else None


def refuse(message: str) -> NoReturn:
    """Raise a `RecordingError`, which the loader cannot swallow."""
    histories = current_recording()
    assert histories is not None
    histories.refuse(message)


def refuse_options(options: Mapping[str, object], advice: Mapping[str, str]) -> None:
    """Refuse the first of the options of `from_pretrained` that is set, and is in `advice`."""
    for name, text in advice.items():
        if options.get(name) is not None and options[name] is not False:
            refuse(f"from_pretrained({name}=...) cannot be deferred. {text}")
