"""Replace a function for one thread, while other threads still get the original.

The first user installs a switch that looks at the calling thread, and the last one removes it.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from shardinit._torch.interrupts import locked, undoing

Function = Callable[..., Any]
Change = tuple[object, str, object]
"""An owner, the name of its attribute, and a value."""

_ABSENT = object()


class _Replacements(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[object, Function]] = []  # each with its user


class _Switch:
    """Calls this thread's innermost replacement, or else the original."""

    def __init__(self, original: Function) -> None:
        self.original = original
        self.replacements = _Replacements()
        self.common: list[tuple[object, Function]] = []  # the replacements for all threads
        self.users: set[object] = set()
        self.to_install: list[Change] = []
        self.to_remove: list[Change] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stack = self.replacements.stack or self.common
        return (stack[-1][1] if stack else self.original)(*args, **kwargs)

    def plan(self, owner: object, name: str, old: object, new: object) -> None:
        self.to_install.append((owner, name, new))
        self.to_remove.insert(0, (owner, name, old))


_LOCK = threading.RLock()
_SWITCHES: dict[Hashable, _Switch] = {}


def patched(owner: object, name: str, replacement: Function) -> AbstractContextManager[Function]:
    """Make the function or method `owner.name` call `replacement`, and yield the original."""
    plan = functools.partial(_attribute_switch, owner, name)
    return _during_block(_Patch((id(owner), name), plan, replacement))


def rerouted(function: FunctionType, replacement: Function) -> AbstractContextManager[Function]:
    """Like `patched`, but through every reference to `function`, which must have no closure."""
    plan = functools.partial(_code_switch, function)
    return _during_block(_Patch(function, plan, replacement))


def wrapped_on_all_threads(
    owner: object, name: str, wrapper: Function
) -> AbstractContextManager[Function]:
    """Make `owner.name` call `wrapper(original, ...)`."""
    plan = functools.partial(_attribute_switch, owner, name)
    return _during_block(_Patch((id(owner), name), plan, wrapper, True))


def rerouted_on_all_threads(
    function: FunctionType, wrapper: Function
) -> AbstractContextManager[Function]:
    """Make every call of `function`, which must have no closure, `wrapper(original, ...)`."""
    return _during_block(_Patch(function, lambda: _code_switch(function), wrapper, True))


def wrap_while_alive(holder: object, owner: object, name: str, wrapper: Function) -> None:
    """On all threads, make `owner.name` call `wrapper(original, ...)` until `holder` is freed."""
    patch = _Patch((id(owner), name), lambda: _attribute_switch(owner, name), wrapper, True)
    weakref.finalize(holder, locked, _LOCK, patch.remove)
    locked(_LOCK, patch.install)


def replaced(owner: object, name: str, replacement: Function) -> AbstractContextManager[Function]:
    """`rerouted`, unless another library has wrapped `owner.name`, which leaves `patched`."""
    function = getattr(owner, name)
    if isinstance(function, FunctionType) and function.__closure__ is None:
        return rerouted(function, replacement)
    return patched(owner, name, replacement)


def replaced_on_all_threads(
    owner: object, name: str, wrapper: Function
) -> AbstractContextManager[Function]:
    """Like `replaced`, with `wrapper(original, ...)`, for threads that have no replacement."""
    function = getattr(owner, name)
    if isinstance(function, FunctionType) and function.__closure__ is None:
        return rerouted_on_all_threads(function, wrapper)
    return wrapped_on_all_threads(owner, name, wrapper)


@dataclass(eq=False, slots=True)
class _Patch:
    """One user of a switch. Call its methods under the lock."""

    place: Hashable
    plan: Callable[[], _Switch]
    replacement: Function
    on_all_threads: bool = False  # then `replacement` is given the original first

    def install(self) -> Function:
        switch = _SWITCHES.get(self.place) or _SWITCHES.setdefault(self.place, self.plan())
        switch.users.add(self)
        if self.on_all_threads:
            switch.common.append((self, functools.partial(self.replacement, switch.original)))
        else:
            switch.replacements.stack.append((self, self.replacement))
        _apply(switch.to_install)
        return switch.original

    def remove(self) -> None:
        if (switch := _SWITCHES.get(self.place)) is None:
            return
        own = switch.replacements
        own.stack = [entry for entry in own.stack if entry[0] is not self]
        switch.common = [entry for entry in switch.common if entry[0] is not self]
        switch.users.discard(self)
        if not switch.users:
            _apply(switch.to_remove)
            del _SWITCHES[self.place]


@contextmanager
def _during_block(patch: _Patch) -> Iterator[Function]:
    with undoing(lambda: locked(_LOCK, patch.remove)):
        yield locked(_LOCK, patch.install)


def _apply(changes: list[Change]) -> None:
    """Make the changes, and empty the list. After an interrupt, another call finishes the work."""
    for owner, name, value in changes:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
    changes.clear()


def _attribute_switch(owner: object, name: str) -> _Switch:
    switch = _Switch(getattr(owner, name))

    @functools.wraps(switch.original)
    def call(*args: Any, **kwargs: Any) -> Any:  # a function, so that it binds as a method
        return switch(*args, **kwargs)

    switch.plan(owner, name, vars(owner).get(name, _ABSENT), call)
    return switch


def _code_switch(function: FunctionType) -> _Switch:
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__ = defaults = function.__kwdefaults__
    twin.__annotations__ = function.__annotations__
    switch = _Switch(twin)
    if "__wrapped__" not in vars(function):  # `inspect.signature` follows it
        switch.plan(function, "__wrapped__", _ABSENT, twin)
    # The new code runs with the function's own globals, so the switch travels as a default.
    # Defaults go in before the code and come out after it: another thread may call in between.
    switch.plan(function, "__kwdefaults__", defaults, {**(defaults or {}), "_switch": switch})
    switch.plan(function, "__code__", function.__code__, _call_switch.__code__)
    return switch


def _call_switch(*args: Any, _switch: _Switch, **kwargs: Any) -> Any:
    return _switch(*args, **kwargs)
