"""Call experts that are split over ranks: show them their local weights, and exchange tokens."""

import contextlib
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardinit.parallel.runtime.dispatch import dispatch, local_columns
from shardinit.parallel.runtime.forwards import (
    Forward,
    Location,
    depending_on,
    from_local_like,
    reading,
    to_local,
    with_attributes,
    wrap_forward,
)

# The attributes in which a module may state how many experts it has.
COUNT_NAMES = ("num_experts", "num_local_experts", "n_routed_experts", "n_experts")


@dataclass(frozen=True)
class LocalExperts:
    """One rank's part of a module of experts."""

    module: nn.Module  # inside any adapters
    locations: tuple[Location, ...]  # also those of the adapters
    interleaved: frozenset[Location]  # see `AdaptedExperts`
    adapters: tuple[tuple[nn.Module, Mapping[str, object]], ...]  # each with its local attributes
    count: int | None
    mesh: DeviceMesh  # the one axis that splits the experts
    keywords: Mapping[str, object]  # each goes to an `ep_forward` that has such a parameter
    casts: Mapping[Location, torch.dtype]  # left to us, since FSDP2 would cast all weights alike


def wrap_experts(outermost: nn.Module, experts: LocalExperts) -> None:
    """Change the forward of `experts`. `outermost` is their module, or an adapter around it."""
    wrap_forward(experts.module, _with_tokens_exchanged, experts)
    wrap_forward(outermost, _with_local_weights, experts)


def _with_local_weights(
    experts: LocalExperts, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    group = experts.mesh.get_group()
    weights = {location: location.get() for location in experts.locations}
    for location in experts.locations:  # in the same order on every rank
        if location in experts.interleaved:
            assert experts.count is not None
            weights[location] = local_columns(to_local(weights[location]), experts.count, group)
    link, *views = _scale(1 / group.size(), *weights.values())
    weights = dict(zip(weights, views, strict=True))
    weights |= {location: weights[location].to(dtype) for location, dtype in experts.casts.items()}
    with reading(weights), contextlib.ExitStack() as stack:
        for adapter, values in experts.adapters:
            stack.enter_context(with_attributes(adapter, values))
        output = forward(*args, **kwargs)
    return depending_on(link, output)


def _with_tokens_exchanged(
    experts: LocalExperts, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    if not callable(ep_forward := getattr(experts.module, "ep_forward", None)):
        return _call_dispatcher(forward, experts, args, kwargs)
    with with_attributes(
        experts.module, {"forward": forward}
    ):  # so that it may call `self.forward`
        return _call_own(ep_forward, experts, args, kwargs)


def _call_own(ep_forward: Forward, experts: LocalExperts, args: Any, kwargs: Any) -> Any:
    group = experts.mesh.get_group()
    parameters = inspect.signature(ep_forward).parameters
    kwargs = {key: value for key, value in experts.keywords.items() if key in parameters} | kwargs
    if not inspect.ismethod(ep_forward):
        return ep_forward(group, experts.module, *args, **kwargs)
    first = next(iter(parameters.values()))
    if first.name == "ep_group" and first.kind is not first.KEYWORD_ONLY:
        return ep_forward(group, *args, **kwargs)
    return ep_forward(*args, ep_group=group, **kwargs)


def _call_dispatcher(forward: Forward, experts: LocalExperts, args: Any, kwargs: Any) -> Tensor:
    module, count, group = experts.module, experts.count, experts.mesh.get_group()
    assert count is not None
    given = inspect.signature(forward).bind(*args, **kwargs).arguments.values()
    names = [name for name in COUNT_NAMES if vars(module).get(name) == count]
    with with_attributes(module, dict.fromkeys(names, count // group.size())):
        return dispatch(forward, group, count, *given)


class _Scale(torch.autograd.Function):
    """Return a link for `depending_on`, and the local weights, whose gradients are then scaled.

    An expert's gradient already sums the batches of its whole group, and FSDP2 averages only
    over the other axes. FSDP2's own divide factor is wrong on an axis of one rank.

    It unwraps DTensors itself, since in torch 2.11 `to_local` gives an unused one a zero gradient.
    """

    @staticmethod
    def forward(ctx: Any, factor: float, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.factor = factor
        ctx.wraps = [from_local_like(weight) for weight in weights]
        views = [to_local(weight).detach() for weight in weights]
        frozen = (
            v for v, needed in zip(views, ctx.needs_input_grad[1:], strict=True) if not needed
        )
        ctx.mark_non_differentiable(*frozen)
        return torch.empty(0, device=weights[0].device), *views

    @staticmethod
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *(
            None if grad is None else wrap(grad * ctx.factor)
            for grad, wrap in zip(grads, ctx.wraps, strict=True)
        )


_scale: Forward = _Scale.apply
