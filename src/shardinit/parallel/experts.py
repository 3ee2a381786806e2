"""Split stacked experts over ranks, as DTensors of the global shape, and apply FSDP2 to them."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

from shardinit.model import join, parameter_slots, parents
from shardinit.parallel.adapted import adapters_of
from shardinit.parallel.blocks import is_norm
from shardinit.parallel.config import Modules, ShardConfig, located, refuse
from shardinit.parallel.owners import Slots, set_parameter
from shardinit.parallel.precision import uncast
from shardinit.parallel.runtime import (
    COUNT_NAMES,
    Forward,
    LocalExperts,
    Location,
    can_dispatch,
    wrap_experts,
)
from shardinit.parallel.stacked import even_placement
from shardinit.ranks import rank_device

# By name, the arguments that a library's `ep_forward` may ask for, each made from the config.
EP_FORWARD_KEYWORDS: dict[str, Callable[[ShardConfig], object]] = {}


def expert_slots(module: nn.Module) -> Slots:
    """Return the parameters to split: all but scalars, and norms that the experts share."""
    return {
        parameter: held
        for parameter, held in parameter_slots(module).items()
        if parameter.ndim > (1 if held[0].module_name and is_norm(held[0].module) else 0)
    }


def check_experts(experts: Modules, slots: Slots, config: ShardConfig) -> None:
    """Raise `ConfigError` unless every module can be split and called."""
    size = config.expert_parallel_size
    if not config.moe_modules:
        message = (
            f"{size} needs moe_modules, a list of the modules that hold the experts, "
            "such as 'model.layers.{*}.mlp.experts'."
        )
        refuse([located(config, "expert_parallel_size", message)])
    for name, module in experts.items():
        if any(parent in experts for parent in parents(name)):
            refuse([located(config, "moe_modules", f"{name!r} lies inside another of them.")])
        inner, adapters = adapters_of(module, size)
        if problem := _structure_problem(module, slots) or _call_problem(inner):
            refuse([located(config, "moe_modules", f"{name!r} {problem}")])
        interleaved = {matrix for adapter in adapters.values() for matrix in adapter.interleaved}
        if problem := _size_problem(name, module, _count(inner), size, interleaved):
            refuse([located(config, "expert_parallel_size", problem)])


def shard_experts(
    module: nn.Module,
    meshes: tuple[DeviceMesh, DeviceMesh],
    options: Mapping[str, Any],
    config: ShardConfig,
    in_float32: Collection[Tensor],
) -> None:
    """Split the experts over the first of `meshes`, and apply FSDP2 over the second."""
    split, rest = meshes
    inner, adapters = adapters_of(module, split.size())
    slots, count = expert_slots(module), _count(inner)
    where = {p: [Location(slot.module, slot.path) for slot in held] for p, held in slots.items()}
    flat = tuple(location for locations in where.values() for location in locations)
    interleaved = frozenset(
        location for a in adapters.values() for p in a.interleaved for location in where[p]
    )
    casts: dict[Location, torch.dtype] = {}
    if any(parameter in in_float32 for parameter in slots):
        others = (p for p in slots if p not in in_float32 and p.is_floating_point())
        casts = {place: options["mp_policy"].param_dtype for p in others for place in where[p]}
        options = uncast(options)
    for parameter, held in slots.items():
        set_parameter(held, _split(parameter, split))
    attributes = tuple((adapter, how.attributes) for adapter, how in adapters.items())
    keywords = {name: make(config) for name, make in EP_FORWARD_KEYWORDS.items()}
    wrap_experts(
        module, LocalExperts(inner, flat, interleaved, attributes, count, split, keywords, casts)
    )
    placement = functools.partial(even_placement, ranks=rest.shape[-1])
    fully_shard(module, **{**options, "mesh": rest, "shard_placement_fn": placement})
    for location in flat:
        location.get().allreduce = False  # Megatron's optimisers read this


def _count(module: nn.Module) -> int | None:
    stated = (getattr(module, name, None) for name in COUNT_NAMES)
    stacked = (p.shape[0] for p in expert_slots(module) if p.ndim >= 3)
    return next((count for count in (*stated, *stacked) if isinstance(count, int)), None)


def _structure_problem(module: nn.Module, slots: Slots) -> str | None:
    own = expert_slots(module)
    lists = (m for m in module.modules() if isinstance(m, nn.ModuleList | nn.ParameterList))
    if not own or any(len(list(m.parameters())) > 1 for m in lists):
        return "must hold its experts stacked in 3-D parameters, or flattened to 2-D."
    if any(isinstance(parameter, DTensor) for parameter in own):
        return "is already sharded. Leave the experts out of your tensor-parallel plan."
    inside = set(module.modules())
    if any(slot.module not in inside for parameter in own for slot in slots[parameter]):
        return "shares a parameter with another module. Untie it, or share the whole module."
    return None


def _call_problem(module: nn.Module) -> str | None:
    if callable(ep_forward := getattr(module, "ep_forward", None)):
        if inspect.ismethod(ep_forward) and not _takes_ep_group(ep_forward):
            return (
                "needs ep_forward to be a static method (ep_group, self, ...), or take ep_group=."
            )
        return None
    if not can_dispatch(module.forward):
        inner = [name for name, child in module.named_children() if can_dispatch(child.forward)]
        return (
            "has no ep_forward, and its forward is not (hidden_states, top_k_index, top_k_weights)."
            + (f" Did you mean its child {inner[0]!r}?" if inner else " Add an ep_forward.")
        )
    if (count := _count(module)) is None:
        return "has flattened experts, so it needs a num_experts attribute."
    if count in (len(buffer) for buffer in module.buffers() if buffer.ndim):
        return "has a buffer for each expert, which is not split. Add an ep_forward that slices it."
    return None


def _size_problem(
    name: str, module: nn.Module, count: int | None, size: int, interleaved: set[Tensor]
) -> str | None:
    if count is not None and count % size:
        nearest = max(n for n in range(1, size) if count % n == 0)
        return f"{size} does not divide the {count} experts of {name!r}. Did you mean {nearest}?"
    for parameter, (slot, *_) in expert_slots(module).items():
        if parameter in interleaved:
            if len(parameter) % size:
                rows = f"the {len(parameter)} rows of {join(name, slot.name)!r}"
                return f"{size} does not divide {rows}. Use a size that does."
        elif len(parameter) % (count or size):
            return (
                f"dim 0 of {join(name, slot.name)!r}, {len(parameter)}, does not "
                f"split into {count or size} equal parts. Keep only experts in that module."
            )
    return None


def _takes_ep_group(method: Forward) -> bool:
    parameters = inspect.signature(method).parameters
    return "ep_group" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _split(parameter: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    rows = len(parameter) // mesh.size()
    local = parameter.detach().narrow(0, rows * mesh.get_local_rank(), rows).contiguous()
    local = local if local.is_meta else local.to(rank_device(mesh.device_type))
    return nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]), parameter.requires_grad)
