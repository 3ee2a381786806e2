"""Change what a module's forward does, while the module keeps its class and its names."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardinit.parallel.holders import Slot
from shardinit.parallel.torch_internals import flatten

Forward = Callable[..., Any]


def wrap_forward(module: nn.Module, wrapper: Forward, *leading: object) -> None:
    """Make `module.forward(...)` call `wrapper(*leading, old_forward, ...)`.

    The signature stays, since transformers reads it. Unlike a closure, a partial follows its
    module through `copy.deepcopy`.
    """
    old = module.forward
    module.forward = functools.update_wrapper(functools.partial(wrapper, *leading, old), old)


@contextlib.contextmanager
def reading(views: Mapping[Slot, Tensor]) -> Iterator[None]:
    """Inside, each slot holds its view in place of its parameter."""
    held = {slot: slot.module._parameters[slot.name] for slot in views}
    try:
        for slot, view in views.items():
            slot.module._parameters[slot.name] = view  # type: ignore[assignment]
        yield
    finally:
        for slot, parameter in held.items():
            slot.module._parameters[slot.name] = parameter


def needs_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def depending_on(link: Tensor, output: Any) -> Any:
    """`output`, whose backward reaches the node that made `link` even if nothing used it.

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
