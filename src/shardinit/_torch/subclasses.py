"""Take wrapper subclasses apart and put them together, by the protocol of `torch.compile`."""

import dataclasses
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardinit._torch import internals
from shardinit._torch.edit_guard import own_class
from shardinit._torch.patching import patched
from shardinit._torch.tensors import is_wrapper

_MAKE_WRAPPER = Tensor._make_wrapper_subclass  # every wrapper's `__new__` ends here


def wrappers_on_meta(shown: torch.device) -> AbstractContextManager[object]:
    """Put a wrapper on meta if it takes its device from a recorded tensor, which shows `shown`.

    Function modes do not see this call.
    """

    def make(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("device") is shown:
            kwargs["device"] = torch.device("meta")
        wrapper: Tensor = _MAKE_WRAPPER(*args, **kwargs)
        return wrapper

    return patched(*internals.MAKE_WRAPPER.place(), make)


class WrapperSpec(NamedTuple):
    """All of a wrapper but its inner tensors."""

    kind: Any
    context: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def build(self, inner: Mapping[str, Tensor]) -> Tensor:
        context = _on_device(self.context, next(iter(inner.values())).device)
        shape = torch.Size(self.shape)
        wrapper: Tensor = self.kind.__tensor_unflatten__(dict(inner), context, shape, self.strides)
        return wrapper


def take_apart(wrapper: Any) -> tuple[WrapperSpec, dict[str, Tensor]] | None:
    """Return a wrapper's spec and inner tensors, or None if its class does not list them."""
    if not hasattr(wrapper, "__tensor_flatten__") or not hasattr(wrapper, "__tensor_unflatten__"):
        return None
    names, context = wrapper.__tensor_flatten__()
    spec = WrapperSpec(own_class(wrapper), context, tuple(wrapper.shape), wrapper.stride())
    return spec, {name: getattr(wrapper, name) for name in names}


def sole_inner(wrapper: Tensor) -> Tensor | None:
    """The plain tensor that has the wrapper's own values, if it wraps just that, as in float8."""
    first, *others = parts[1].values() if (parts := take_apart(wrapper)) else [None]
    if first is None or others or is_wrapper(first):
        return None
    return first if (first.shape, first.dtype) == (wrapper.shape, wrapper.dtype) else None


def _on_device(context: Any, device: torch.device) -> Any:
    """Some classes note their device in the context, and do not ask their inner tensors."""
    if isinstance(context, torch.device):
        return device
    if isinstance(context, dict):
        return {name: _on_device(value, device) for name, value in context.items()}
    if dataclasses.is_dataclass(context) and isinstance(
        getattr(context, "device", 0), torch.device
    ):
        return dataclasses.replace(context, device=device)  # type: ignore[type-var]
    return context
