"""What it takes to watch one tensor or one module, and to leave the rest of torch alone.

A watched tensor is the same object with another class: a subclass of its own, of the same name.

Torch's initialisers, `load_state_dict` and `Parameter` ask a tensor the same questions as any other
code, and need other answers. They are recognised by the identity of their code or their module.
Patching them instead would change them for every tensor of the process.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from shardinit._torch.interrupts import undoing

APPLY_ATTRIBUTE = "_apply"
SLOT_DICTS = ("_parameters", "_buffers")
_NEW_PARAMETER = nn.Parameter.__new__.__code__
_CALL_MODULE = nn.Module._call_impl.__code__
_LOAD_STATE = nn.Module._load_from_state_dict.__code__

# Torch's own `Tensor.is_meta`. That of a watched tensor looks at its caller, which takes longer.
is_meta: Callable[[Any], bool] = vars(Tensor.__base__)["is_meta"].__get__


class Watched:
    """Goes before a tensor's own class. A subclass adds `__torch_function__` and the events."""

    __slots__ = ()
    own_class: ClassVar[type[Tensor]]
    watcher: ClassVar[type["Watched"]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.own_class(*args, **kwargs)  # libraries write `type(parameter)(data)`

    def on_skipped_write(self) -> None:
        """An initialiser of torch's is about to return at once, because this is a meta tensor."""

    def on_filled(self) -> None:
        """This object is about to get other contents, which its views will not share."""

    @property
    def is_meta(self) -> bool:
        on_meta, caller = is_meta(self), sys._getframe(1)
        if on_meta and is_initialiser(caller):
            self.on_skipped_write()
        # `load_state_dict` would warn that its copy does nothing.
        return on_meta and caller.f_code is not _LOAD_STATE

    # Given a subclass, `Parameter(data)` insists that `detach` keeps the class, and then only sets
    # `_is_param`. These two make it return a true `Parameter`, as it would without us.
    def detach(self) -> Tensor:
        result: Tensor = super().detach()  # type: ignore[misc]
        if sys._getframe(1).f_code is _NEW_PARAMETER:
            result.__class__ = type(self)  # type: ignore[assignment]
        return result

    @property
    def _is_param(self) -> bool:
        return bool(vars(self).get("_is_param"))

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        caller = sys._getframe(1)
        if caller.f_code is _NEW_PARAMETER and self.own_class in (Tensor, nn.Parameter):
            self.__class__ = _watched_class(caller.f_locals["cls"], cast(Hashable, self.watcher))
        else:
            vars(self)["_is_param"] = value


def watch(tensor: Tensor, watcher: type[Watched]) -> None:
    if not issubclass(kind := type(tensor), Watched):
        tensor.__class__ = _watched_class(kind, cast(Hashable, watcher))


def unwatch(tensor: Tensor) -> None:
    if issubclass(kind := type(tensor), Watched):
        tensor.__class__ = kind.own_class


def own_class(tensor: Tensor) -> type[Tensor]:
    return kind.own_class if issubclass(kind := type(tensor), Watched) else kind


@contextlib.contextmanager
def unwatched(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Give the tensors their own classes for a while, so that torch treats them as ever."""
    classes = [(tensor, type(tensor)) for tensor in tensors if issubclass(type(tensor), Watched)]

    def watch_again() -> None:
        for tensor, kind in classes:
            tensor.__class__ = kind

    with undoing(watch_again) if classes else no_subclass_functions():
        for tensor, _ in classes:
            unwatch(tensor)
        yield


@functools.cache
def _watched_class(kind: Any, watcher: Any) -> Any:
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__slots__": ()}
    metaclass: Any = type(kind)
    return metaclass(
        kind.__name__, (watcher, kind), names | {"own_class": kind, "watcher": watcher}
    )


def no_subclass_functions() -> contextlib.AbstractContextManager[None]:
    """Turn off the `__torch_function__` of subclasses, but not of modes. It is for reading fast."""
    return torch._C.DisableTorchFunctionSubclass()


def with_subclass_functions() -> contextlib.AbstractContextManager[None]:
    """Undo `no_subclass_functions`, and `no_function_modes` too."""
    return torch._C._EnableTorchFunction()


def reset_versions(tensors: Iterable[Tensor]) -> None:
    """Set the count of writes back to 0, for each tensor and for its views."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    torch._C._autograd._unsafe_set_version_counter(counted, (0,) * len(counted))


def is_initialiser(frame: FrameType) -> bool:
    """Whether the frame is in `torch.nn.init`, which asks `is_meta` only to skip its work."""
    return frame.f_globals is vars(nn.init)


def in_forward() -> bool:
    """Whether this thread is inside a call of a module. Torch keeps no record of that."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _CALL_MODULE:
        frame = frame.f_back
    return frame is not None


Observer = Callable[[str, Tensor | None, Tensor | None], None]


class _ObservedDict(dict[str, Any]):
    __slots__ = ("observer",)

    def __init__(self, observer: Observer, contents: Any = ()) -> None:
        super().__init__(contents)
        self.observer = observer

    def __setitem__(self, name: str, tensor: Tensor | None) -> None:
        self.observer(name, self.get(name), tensor)
        super().__setitem__(name, tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ObservedDict, (self.observer, dict(self))


def observe_slots(module: nn.Module, observer: Observer | None) -> None:
    """Call `observer(name, old, new)` as each parameter or buffer is set. `None` removes it.

    FSDP2 and `Module.to` write straight into the module's dicts, where no hook sees them.
    """
    attributes = vars(module)
    for name in SLOT_DICTS:
        holder = attributes.get(name)
        if observer is not None and type(holder) is dict:
            attributes[name] = _ObservedDict(observer, holder)
        elif observer is None and type(holder) is _ObservedDict:
            attributes[name] = dict(holder)


def intercept_apply(module: nn.Module, interceptor: Callable[..., Any] | None) -> None:
    """Send this module's `to`, `half` and `to_empty` through `interceptor(module, convert)`.

    They all end in `Module._apply`, which has no hook. `None` removes the interceptor.
    """
    if interceptor is None:
        del vars(module)[APPLY_ATTRIBUTE]
    else:
        vars(module)[APPLY_ATTRIBUTE] = functools.partial(_apply, module, interceptor)


def _apply(module: nn.Module, interceptor: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return interceptor(module, lambda: type(module)._apply(module, *args, **kwargs))
