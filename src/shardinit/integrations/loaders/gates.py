"""Patch a library for one recording, whether it is imported before that or during it."""

import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import Any, NoReturn

import wrapt

from shardinit._torch import is_mode_active, locked, replaced_on_all_threads, undoing
from shardinit.internals import Target
from shardinit.recording import Recorder, current_recording

Around = Callable[..., Any]
"""Is called in a function's place, with the original first and then the arguments."""

NO_DEVICE_MAP = "Leave it out: shard the model, and materialize puts each shard on its device."
NO_QUANTISER = "Load weights that are not quantised, and quantise the model after materialize."


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: set[Gates] = set()  # a block inside another one needs no patches of its own


_THREAD = _Thread()
_LOCK = threading.RLock()
_AWAITED: dict[ExitStack, "Gates"] = {}  # by all threads, as any may do the import
_HOOKED: set[str] = set()  # the modules whose next import calls `_on_import`


class Gates:
    """The gates that a library gets in every recording. Call it for a block that sets them."""

    def __init__(self, arounds: Mapping[Target, Around]) -> None:
        self._by_module: dict[str, dict[Target, Around]] = {}
        for target, around in arounds.items():
            self._by_module.setdefault(target.module, {})[target] = around

    def __call__(self) -> AbstractContextManager[object]:
        return nullcontext() if self in _THREAD.entered else self._block()

    def set_in(self, module: str, stack: ExitStack) -> None:
        """Set the gates of one module, until `stack` ends."""
        for target, around in self._by_module.get(module, {}).items():
            stack.enter_context(gate(target, around))

    @contextmanager
    def _block(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(undoing(lambda: _THREAD.entered.discard(self)))
            _THREAD.entered.add(self)
            if awaited := [name for name in self._by_module if name not in sys.modules]:
                for name in set(awaited) - _HOOKED:
                    wrapt.register_post_import_hook(_on_import, name)
                    _HOOKED.add(name)
                later = stack.enter_context(ExitStack())
                stack.enter_context(
                    undoing(lambda: locked(_LOCK, lambda: _AWAITED.pop(later, None)))
                )
                _AWAITED[later] = self
            for name in self._by_module:
                if sys.modules.get(name) is not None:
                    importlib.import_module(name)  # waits if another thread is importing it
                    self.set_in(name, stack)
            yield


def _on_import(module: ModuleType) -> None:
    def set_gates() -> None:
        for stack, gates in list(_AWAITED.items()):
            gates.set_in(module.__name__, stack)

    _HOOKED.discard(module.__name__)
    locked(_LOCK, set_gates)


def gate(target: Target, around: Around) -> AbstractContextManager[object]:
    """Turn each recorded call of `target` into `around(original, *args, **kwargs)`.

    That holds for references that were taken earlier, as in `defer(Model.from_pretrained, name)`,
    and inside another program's wrappers.
    """

    def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_mode_active(Recorder):
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)  # other threads, and our own readers

    return replaced_on_all_threads(*target.place(), call) if target.is_present() else nullcontext()


def bound(
    target: Target, original: Callable[..., Any], args: Any, kwargs: Any, *needed: str
) -> inspect.BoundArguments:
    """Bind a call of `target`, and refuse it if `original` lacks a parameter in `needed`."""
    signature = inspect.signature(original)
    if missing := [name for name in needed if name not in signature.parameters]:
        table = target.table
        refuse(
            f"{target} cannot be deferred, since it has no parameter {missing[0]!r}. If your "
            "program wraps it, decorate the wrapper with functools.wraps. If not, install a "
            f"release that shardinit knows: {table.library} {table.known}."
        )
    return signature.bind(*args, **kwargs)


def refuse(message: str) -> NoReturn:
    """Raise a `RecordingError`, which the loader cannot swallow."""
    current_recording().refuse(message)


def refuse_options(options: Mapping[str, object], advice: Mapping[str, str]) -> None:
    """Refuse the first of the options of `from_pretrained` that is set, and is in `advice`."""
    for name, text in advice.items():
        if options.get(name) is not None and options[name] is not False:
            refuse(f"from_pretrained({name}=...) cannot be deferred. {text}")
