"""Change what a module's forward does, while the module keeps its class and its names."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import buffer_dict, flatten, parameter_dict
from shardinit.stream import contiguous_strides

Forward = Callable[..., Any]


def has_forward(module: nn.Module) -> bool:
    """Return whether the module can be called. A container's hooks would never run."""
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def wrap_forward(module: nn.Module, wrapper: Forward, *leading: object) -> None:
    """Make `module.forward(...)` call `wrapper(*leading, old_forward, ...)`.

    The signature stays, since transformers reads it. Unlike a closure, a partial follows its
    module through `copy.deepcopy`.
    """
    old = module.forward
    module.forward = functools.update_wrapper(functools.partial(wrapper, *leading, old), old)


class Location(NamedTuple):
    """Where a parameter is. Unlike a `Slot`, it does not keep the unsharded tensor alive."""

    module: nn.Module
    path: str

    def get(self) -> Any:
        return parameter_dict(self.module)[self.path]


@contextlib.contextmanager
def reading(views: Mapping[Location, Tensor]) -> Iterator[None]:
    """Put each view in the place of its parameter, for the length of the block."""
    held = {location: location.get() for location in views}
    try:
        for location, view in views.items():
            parameter_dict(location.module)[location.path] = view
        yield
    finally:
        for location, parameter in held.items():
            parameter_dict(location.module)[location.path] = parameter
            # A parametrization that came and went has put the view back as a buffer.
            buffer_dict(location.module).pop(location.path, None)


@contextlib.contextmanager
def with_attributes(module: nn.Module, values: Mapping[str, object]) -> Iterator[None]:
    """Set plain attributes of `module` for the length of the block."""
    before = {name: vars(module)[name] for name in values}
    vars(module).update(values)
    try:
        yield
    finally:
        vars(module).update(before)


def to_local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def from_local_like(tensor: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the inverse of `to_local` for the layout of `tensor`, without keeping it alive."""
    if not isinstance(tensor, DTensor):
        return lambda local: local
    mesh, placements, shape = tensor.device_mesh, tensor.placements, tensor.shape
    return lambda local: DTensor.from_local(
        local.contiguous(), mesh, placements, shape=shape, stride=contiguous_strides(shape)
    )


def needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def depending_on(link: Tensor, output: Any) -> Any:
    """Return `output`, whose backward reaches the node that made `link` even if nothing used it.

    That node starts a collective, which a rank must join also when it has no gradient to add.
    """
    leaves, rebuild = flatten(output)
    if not link.requires_grad or not any(map(needs_grad, leaves)):
        return output
    return rebuild([_link(leaf, link) if needs_grad(leaf) else leaf for leaf in leaves])


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, link: Tensor) -> Tensor:
        return value.detach()  # not a view, so the caller may still write to it

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


_link: Forward = _Link.apply
