"""Parameters that stay whole on every rank: those of ignored modules, and those FSDP2 refuses.

Trainable ones become replicated DTensors, since foreach optimisers cannot mix DTensors with plain
tensors. A forward reads them as plain tensors, and its backward averages their gradients.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.module_tracker import ModuleTracker
from torch.utils.weak import WeakTensorKeyDictionary

from shardinit._torch import flatten, uncompiled
from shardinit.model import is_under, named_modules, parents
from shardinit.parallel.owners import Slots, set_parameter
from shardinit.parallel.runtime.forwards import (
    Forward,
    Location,
    depending_on,
    from_local_like,
    has_forward,
    reading,
    to_local,
    wrap_forward,
)
from shardinit.ranks import rank_device

_UNCAST = WeakTensorKeyDictionary()  # for each view in `param_dtype`, the one it was cast from


@dataclass(frozen=True)
class _Scope:
    """The replicated parameters below one module."""

    locations: tuple[Location, ...]
    mesh: DeviceMesh
    policy: MixedPrecisionPolicy
    is_ignored: bool
    uncast: frozenset[Location]  # kept in float32


def unshardable(owners: Mapping[Tensor, nn.Module]) -> set[Tensor]:
    """Return scalars, and trainable parameters whose dtype is not the main one of their unit."""
    sizes: dict[nn.Module, Counter[torch.dtype]] = defaultdict(Counter)
    for parameter, unit in owners.items():
        if parameter.requires_grad:
            sizes[unit][parameter.dtype] += parameter.numel()
    return {
        parameter
        for parameter, unit in owners.items()
        if parameter.ndim == 0
        or (parameter.requires_grad and parameter.dtype != sizes[unit].most_common(1)[0][0])
    }


def replicate(
    model: nn.Module,
    slots: Slots,
    ignored: Collection[str],
    mesh: DeviceMesh,
    policy: MixedPrecisionPolicy,
    in_float32: Collection[Tensor],
) -> set[Tensor]:
    """Replicate the parameters of `slots` over `mesh`, and return those now in their places."""
    parameters = set()
    below: dict[str, list[Location]] = defaultdict(list)
    kept = [slot for parameter, held in slots.items() if parameter in in_float32 for slot in held]
    uncast = frozenset(Location(slot.module, slot.path) for slot in kept)
    for parameter, held in slots.items():
        parameters.add(replica := _replica(parameter, mesh))
        set_parameter(held, replica)
        for slot in held:
            for name in (slot.module_name, *parents(slot.module_name)):
                below[name].append(Location(slot.module, slot.path))
    # A module may read its descendants' parameters, and any module may be the first one called.
    modules = {module: name for name, module in dict(named_modules(model)).items()}
    for module, name in modules.items():
        if name in below and has_forward(module):
            is_ignored = name != "" and is_under(name, ignored)
            scope = _Scope(tuple(below[name]), mesh, policy, is_ignored, uncast)
            wrap_forward(module, _forward, scope)
    return parameters


def _replica(parameter: Tensor, mesh: DeviceMesh) -> Tensor:
    if isinstance(parameter, DTensor):  # the user's tensor parallelism
        return parameter
    if not parameter.is_meta:
        parameter.data = parameter.data.to(rank_device(mesh.device_type))
    if not parameter.requires_grad:
        return parameter
    return nn.Parameter(DTensor.from_local(parameter.detach(), mesh, [Replicate()] * mesh.ndim))


def _forward(scope: _Scope, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    current = {location: location.get() for location in scope.locations}
    # Where a module above has put in a view already, the location holds no Parameter.
    parameters = dict.fromkeys(t for t in current.values() if isinstance(t, nn.Parameter))
    views = {p: _view(p, scope.mesh) for p in parameters if not p.requires_grad}
    trainable, link = [p for p in parameters if p.requires_grad], None
    if trainable:
        link, *tracked = _read(scope, *trainable)
        views.update(zip(trainable, tracked, strict=True))
    if (dtype := scope.policy.param_dtype) is not None:
        if scope.is_ignored and _keeps_its_dtype(dtype, bool(parameters), [args, kwargs]):
            views |= {tensor: _UNCAST[tensor] for tensor in current.values() if tensor in _UNCAST}
        else:
            kept = {tensor for where, tensor in current.items() if where in scope.uncast}
            views = {p: view if p in kept else _cast(view, dtype) for p, view in views.items()}
    with reading({where: views[tensor] for where, tensor in current.items() if tensor in views}):
        output = forward(*args, **kwargs)
    return output if link is None else depending_on(link, output)


def _keeps_its_dtype(dtype: torch.dtype, is_outermost: bool, inputs: object) -> bool:
    """Return whether an ignored module stays uncast, as for `self.autoencoder(x.float())`."""
    tensors = (leaf for leaf in flatten(inputs)[0] if isinstance(leaf, Tensor))
    if given := {tensor.dtype for tensor in tensors if tensor.is_floating_point()}:
        return dtype not in given
    return is_outermost and not ModuleTracker().is_bw  # called on its own, and not to recompute


def _cast(view: Tensor, dtype: torch.dtype) -> Tensor:
    if not view.is_floating_point() or view.dtype == dtype:
        return view
    cast = view.to(dtype)
    _UNCAST[cast] = view
    return cast


def _view(parameter: Tensor, mesh: DeviceMesh) -> Tensor:
    is_replica = isinstance(parameter, DTensor) and parameter.device_mesh == mesh
    return (to_local(parameter) if is_replica else parameter).detach()


class _Read(torch.autograd.Function):
    """Return a link for `depending_on`, and plain views. Backward all-reduces on each axis."""

    @staticmethod
    def forward(ctx: Any, scope: _Scope, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.scope, ctx.parameters = scope, parameters
        link = torch.empty(0, device=parameters[0].device)
        return link, *(_view(parameter, scope.mesh) for parameter in parameters)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _: None, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_average(ctx.parameters, grads, ctx.scope)


@uncompiled  # the compiler cannot trace that backward
def _read(scope: _Scope, *parameters: Tensor) -> Any:
    apply: Forward = _Read.apply
    return apply(scope, *parameters)


def _average(
    parameters: Sequence[Tensor], grads: Sequence[Tensor | None], scope: _Scope
) -> list[Tensor | None]:
    """Return the mean of the ranks' gradients, or None for a parameter that no rank used."""
    shards = [to_local(parameter) for parameter in parameters]
    dtypes = [s.dtype if s.is_complex() else scope.policy.reduce_dtype or s.dtype for s in shards]
    sizes = [*(shard.numel() for shard in shards), len(shards)]
    bucket = shards[0].new_zeros(sum(sizes), dtype=functools.reduce(torch.promote_types, dtypes))
    *parts, uses = bucket.split(sizes)
    for parameter, grad, part in zip(parameters, grads, parts, strict=True):
        if isinstance(grad, DTensor) and isinstance(parameter, DTensor):
            grad = grad.redistribute(placements=parameter.placements).to_local()
        if grad is not None:
            part.view(grad.shape).copy_(grad)
    bucket.div_(scope.mesh.size())
    is_used = [grad is not None for grad in grads]
    uses.fill_(1) if all(is_used) else uses.copy_(torch.tensor(is_used))
    for group in scope.mesh.get_all_groups():
        dist.all_reduce(bucket, group=group)
    if not all(is_used):  # only then does the host wait for the device
        is_used = (uses != 0).tolist()
    return [
        from_local_like(parameter)(part.view(shard.shape).to(shard.dtype)) if used else None
        for parameter, shard, part, used in zip(parameters, shards, parts, is_used, strict=True)
    ]
