"""Replace a function for one thread, while other threads still get the original.

The first user installs a switch that looks at the calling thread, and the last one removes it.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import Any

Function = Callable[..., Any]


class _Replacements(threading.local):
    def __init__(self) -> None:
        self.stack: list[Function] = []


class _Switch:
    """Calls this thread's innermost replacement, or else the original."""

    def __init__(self, original: Function) -> None:
        self.original = original
        self.replacements = _Replacements()
        self.users = 0
        self.undo = ExitStack()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stack = self.replacements.stack
        return (stack[-1] if stack else self.original)(*args, **kwargs)


_LOCK = threading.Lock()
_SWITCHES: dict[Hashable, _Switch] = {}


def patched(owner: object, name: str, replacement: Function) -> AbstractContextManager[Function]:
    """Make the function or method `owner.name` call `replacement`, and yield the original."""
    return _switched((id(owner), name), lambda: _install_attribute(owner, name), replacement)


def rerouted(function: FunctionType, replacement: Function) -> AbstractContextManager[Function]:
    """Like `patched`, but through every reference to `function`, which must have no closure."""
    return _switched(function, lambda: _install_code(function), replacement)


def replaced(owner: object, name: str, replacement: Function) -> AbstractContextManager[Function]:
    """`rerouted`, unless another library has wrapped `owner.name`, which leaves `patched`."""
    function = getattr(owner, name)
    if isinstance(function, FunctionType) and function.__closure__ is None:
        return rerouted(function, replacement)
    return patched(owner, name, replacement)


@contextmanager
def _switched(
    place: Hashable, install: Callable[[], _Switch], replacement: Function
) -> Iterator[Function]:
    with _installed(place, install) as switch:
        switch.replacements.stack.append(replacement)
        try:
            yield switch.original
        finally:
            switch.replacements.stack.pop()


@contextmanager
def _installed(place: Hashable, install: Callable[[], _Switch]) -> Iterator[_Switch]:
    with _LOCK:
        if place not in _SWITCHES:
            _SWITCHES[place] = install()
        switch = _SWITCHES[place]
        switch.users += 1
    try:
        yield switch
    finally:
        with _LOCK:
            switch.users -= 1
            if not switch.users:
                _SWITCHES.pop(place).undo.close()


def _install_attribute(owner: object, name: str) -> _Switch:
    switch = _Switch(getattr(owner, name))

    @functools.wraps(switch.original)
    def call(*args: Any, **kwargs: Any) -> Any:  # a function, so that it binds as a method
        return switch(*args, **kwargs)

    if name in vars(owner):
        switch.undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        switch.undo.callback(delattr, owner, name)
    setattr(owner, name, call)
    return switch


def _install_code(function: FunctionType) -> _Switch:
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__annotations__ = function.__annotations__
    switch = _Switch(twin)
    if "__wrapped__" not in vars(function):  # `inspect.signature` follows it
        vars(function)["__wrapped__"] = twin
        switch.undo.callback(delattr, function, "__wrapped__")
    # The new code runs with the function's own globals, so the switch travels as a default.
    # Defaults go in before the code and come out after it: another thread may call in between.
    changes = {
        "__kwdefaults__": {**(function.__kwdefaults__ or {}), "_switch": switch},
        "__code__": _call_switch.__code__,
    }
    for name, value in changes.items():
        switch.undo.callback(setattr, function, name, getattr(function, name))
        setattr(function, name, value)
    return switch


def _call_switch(*args: Any, _switch: _Switch, **kwargs: Any) -> Any:
    return _switch(*args, **kwargs)
