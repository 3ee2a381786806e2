"""Replace a function for one thread, while other threads still get the original.

`patched` changes an attribute. `replaced` changes the code of the function behind it, so it also
reaches references that were taken earlier, and works inside other programs' wrappers.

The first user installs a switch that looks at the calling thread, and the last one removes it.
"""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from shardinit._torch.interrupts import locked, undoing

Function = Callable[..., Any]
Change = tuple[object, str, object]
"""An owner, the name of its attribute, and a value."""

_ABSENT = object()
_IS_COPY = "_shardinit_copy"  # marks the copy that keeps a replaced function's own code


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


def replaced(
    owner: object, name: str, replacement: Function, value: object = None
) -> AbstractContextManager[Function]:
    """Like `patched`, but through every reference to the function.

    `value` is what `owner.name` was earlier, to use in place of what it is now.
    """
    return _during_block(_Patch(*_switch_for(owner, name, value), replacement))


def replaced_on_all_threads(
    owner: object, name: str, wrapper: Function
) -> AbstractContextManager[Function]:
    """Like `replaced`, with `wrapper(original, ...)`, for threads that have no replacement."""
    return _during_block(_Patch(*_switch_for(owner, name), wrapper, True))


def wrap_while_alive(holder: object, owner: object, name: str, wrapper: Function) -> None:
    """On all threads, make `owner.name` call `wrapper(original, ...)` until `holder` is freed."""
    patch = _Patch((id(owner), name), lambda: _attribute_switch(owner, name), wrapper, True)
    weakref.finalize(holder, locked, _LOCK, patch.remove)
    locked(_LOCK, patch.install)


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


def _switch_for(
    owner: Any, name: str, value: object = None
) -> tuple[Hashable, Callable[[], _Switch]]:
    """Return the place to patch for `owner.name`, and a function that makes its switch."""
    if value is None:
        value = vars(owner).get(name) or getattr(owner, name)
    is_module = isinstance(owner, ModuleType)
    package = (owner.__name__ if is_module else owner.__module__).partition(".")[0]
    qualname = name if is_module else f"{owner.__qualname__}.{name}"
    find = _cached_function_behind if isinstance(value, Hashable) else _function_behind
    if (function := find(value, package, qualname)) is None:  # such as a mock
        return (id(owner), name), lambda: _attribute_switch(owner, name)
    return function, lambda: _code_switch(function)


def _function_behind(value: object, package: str, qualname: str) -> FunctionType | None:
    """Return the package's own function inside any wrappers, or else the outermost function."""
    layers, own = [value], None
    for layer in layers:  # it grows
        is_foreign = True
        if isinstance(layer, FunctionType):
            is_foreign = layer.__globals__.get("__name__", "").partition(".")[0] != package
            if not is_foreign and layer.__qualname__ == qualname:
                own = layer
        for inner in _inside(layer, qualname, is_foreign=is_foreign):
            if not any(inner is each for each in layers):
                layers.append(inner)
    return own or next((each for each in layers if isinstance(each, FunctionType)), None)


_cached_function_behind = functools.lru_cache(256)(_function_behind)  # every recording asks


def _inside(layer: Any, qualname: str, *, is_foreign: bool) -> list[object]:
    """Return what a wrapper may wrap."""
    if isinstance(layer, staticmethod | classmethod | MethodType):
        return [layer.__func__]
    if isinstance(layer, functools.partial | functools.partialmethod):
        return [layer.func]
    if (inner := getattr(layer, "__wrapped__", None)) is not None and not hasattr(inner, _IS_COPY):
        return [inner]
    if not is_foreign or not isinstance(layer, FunctionType):
        return []
    # Without `functools.wraps`, a wrapper keeps the original in its closure, or in a global.
    held = [*(layer.__defaults__ or ())]
    for cell in layer.__closure__ or ():
        with contextlib.suppress(ValueError):  # the variable has no value
            held.append(cell.cell_contents)
    functions: list[object] = [each for each in held if isinstance(each, FunctionType | MethodType)]
    named = (layer.__globals__.get(name) for name in layer.__code__.co_names)
    return functions + [
        each
        for each in named
        if isinstance(each, FunctionType | MethodType) and each.__qualname__ == qualname
    ]


def _attribute_switch(owner: object, name: str) -> _Switch:
    switch = _Switch(getattr(owner, name))

    @functools.wraps(switch.original)
    def call(*args: Any, **kwargs: Any) -> Any:  # a function, so that it binds as a method
        return switch(*args, **kwargs)

    switch.plan(owner, name, vars(owner).get(name, _ABSENT), call)
    return switch


def _code_switch(function: FunctionType) -> _Switch:
    code, defaults = function.__code__, function.__kwdefaults__
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__annotations__ = defaults, function.__annotations__
    setattr(copy, _IS_COPY, True)
    switch = _Switch(copy)
    if "__wrapped__" not in vars(function):  # `inspect.signature` follows it
        switch.plan(function, "__wrapped__", _ABSENT, copy)
    # The new code runs with the function's own globals, so the switch travels as a default.
    # Defaults go in before the code and come out after it: another thread may call in between.
    switch.plan(function, "__kwdefaults__", defaults, {**(defaults or {}), "_switch": switch})
    is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
    switch.plan(function, "__code__", code, _calling_switch(len(code.co_freevars), is_generator))
    return switch


@functools.cache
def _calling_switch(free_variables: int, is_generator: bool) -> CodeType:
    """Return code that calls `_switch`. Python takes only new code of the same form as the old."""
    names = ", ".join(f"free_{index}" for index in range(free_variables))
    source = f"""
def enclosing({names}):
    def _call_switch(*args, _switch, **kwargs):
        return ({"yield from " * is_generator}_switch(*args, **kwargs))
        [{names}]
"""
    code = compile(source, "<shardinit's patch>", "exec")
    while code.co_name != "_call_switch":
        code = next(each for each in code.co_consts if isinstance(each, CodeType))
    return code
