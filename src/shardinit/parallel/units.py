"""Apply `fully_shard` to the units, children first, and then to the root."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from shardinit._torch import child_dict, inheriting_timeout, parameter_dict, wrapping_quickly
from shardinit.model import is_under, named_modules, parameter_slots, parents
from shardinit.parallel.config import Modules, ShardConfig
from shardinit.parallel.experts import expert_slots
from shardinit.parallel.owners import owner, units_above
from shardinit.parallel.runtime import (
    allow_unused_parameters,
    guard_added_parameters,
    is_watched,
    recompute_,
    refuse_different_units,
)
from shardinit.parallel.selection import Selection
from shardinit.parallel.stacked import placement_of_stacks

Options = Mapping[str, Any]  # the keyword arguments of `fully_shard`


def wrap_units(
    model: nn.Module, selection: Selection, config: ShardConfig, options: Options
) -> None:
    """Recompute, shard and prefetch. `options` names the parameters that stay whole."""
    for module in selection.recomputed.values():
        recompute_(module, use_reentrant=config.use_reentrant)
    options = {**_stacked_placement(model, selection, config, options), **options}
    units = {module: inner_options(options) for module in selection.aligned.values()}
    units |= dict.fromkeys([*selection.blocks.values(), model], options)
    units = {m: own for m, own in units.items() if not isinstance(m, FSDPModule)}  # in float32
    whole, mesh = set(options.get("ignored_params") or ()), options["mesh"]
    lifted = _tied_across_units(model, [*units], whole)
    with wrapping_quickly(), inheriting_timeout(mesh.get_group(mesh.ndim - 1)):
        for unit in _children_first(model, units):
            own = lifted.pop(unit, [])
            ignored = whole.union(*lifted.values())
            with _holding(unit, own):
                fully_shard(unit, **{**units[unit], "ignored_params": ignored or None})
    watch_units(model, units, mesh)
    _cast_between_units(model, selection.blocks, options.get("mp_policy", MixedPrecisionPolicy()))
    _set_prefetch(model, selection.blocks, config)


def watch_units(model: nn.Module, units: Collection[nn.Module], mesh: DeviceMesh) -> None:
    """Add the hooks that keep `units`, which were just sharded on `mesh`, right in every step."""
    units = [unit for unit in units if not is_watched(unit)]
    if mesh.size() > 1:
        allow_unused_parameters(model, units, mesh)
        refuse_different_units(model, units, mesh)
        guard_added_parameters(model)


def inner_options(options: Options) -> Options:
    """Return the options for norms, routers and experts, which must not cast inside a block."""
    policy = options.get("mp_policy", MixedPrecisionPolicy())
    return {
        **options,
        "mp_policy": dataclasses.replace(policy, output_dtype=None, cast_forward_inputs=False),
        "reshard_after_forward": options.get("reshard_after_forward") is not False,
    }


def _stacked_placement(
    model: nn.Module, selection: Selection, config: ShardConfig, options: Options
) -> Options:
    """Return the option that splits stacked experts on another dim, where dim 0 is too short."""
    if not isinstance(options.get("reshard_after_forward", True), bool):  # a number needs dim 0
        return {}
    experts = selection.experts.values() if config.expert_parallel_size == 1 else ()
    named = [parameter for module in experts for parameter in expert_slots(module)]
    return {"shard_placement_fn": placement_of_stacks(model, named, options["mesh"].shape[-1])}


def _tied_across_units(
    model: nn.Module, units: list[nn.Module], whole: set[Tensor]
) -> dict[nn.Module, list[Tensor]]:
    """Return the parameters that several units hold, by the outer unit that must own them."""
    tied = {
        p: held for p, held in parameter_slots(model).items() if len(held) > 1 and p not in whole
    }
    done = [module for module in model.modules() if isinstance(module, FSDPModule)]
    lifted: dict[nn.Module, list[Tensor]] = defaultdict(list)
    for parameter, chains in units_above(model, tied, [*units, *done]).items():
        if len({chain[0] for chain in chains}) > 1:
            lifted[owner(chains)].append(parameter)
    return lifted


@contextlib.contextmanager
def _holding(unit: nn.Module, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Show `fully_shard` parameters that lie only inside other units, where it does not search.

    Having found one, it takes charge of it at every place below `unit`.
    """
    if not parameters:
        yield
        return
    child_dict(unit)["_shardinit_tied"] = nn.ParameterList(parameters)
    try:
        yield
    finally:
        del child_dict(unit)["_shardinit_tied"]


def _children_first(model: nn.Module, units: Mapping[nn.Module, object]) -> list[nn.Module]:
    """Order the units from the deepest up. A shared module counts at its deepest path."""
    depths: dict[nn.Module, int] = {}
    for name, module in named_modules(model):
        if module in units:
            depths[module] = max(depths.get(module, 0), len(list(parents(name))))
    return sorted(depths, key=lambda module: -depths[module])


def _cast_between_units(model: nn.Module, blocks: Modules, policy: MixedPrecisionPolicy) -> None:
    """Cast the inputs of layers between blocks, which would get them in `output_dtype`."""
    if policy.param_dtype is None or policy.output_dtype in (None, policy.param_dtype):
        return
    around = {parent for name in blocks for parent in parents(name)}
    leaves = {name for name in blocks if name not in around}
    for name, module in named_modules(model):
        is_between = parameter_dict(module) and not is_under(name, leaves)
        if policy.cast_forward_inputs and is_between and not isinstance(module, FSDPModule):
            module.register_forward_pre_hook(_cast_inputs)


def _cast_inputs(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    weight = next((p for p in module.parameters(recurse=False) if _is_float(p)), None)
    return tuple(a.to(weight.dtype) if weight is not None and _is_float(a) else a for a in args)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _set_prefetch(model: nn.Module, blocks: Modules, config: ShardConfig) -> None:
    """Make each block prefetch its neighbours, with their norms, routers and experts."""
    families: dict[str, list[Any]] = {name: [] for name in blocks}
    for name, module in named_modules(model):
        if isinstance(module, FSDPModule):
            block = next((n for n in (name, *parents(name)) if n in blocks), None)
            if block is not None:
                families[block].append(module)
    forward = list(families.values())
    for i, (unit, *_) in enumerate(forward):
        following = forward[i + 1 : i + 1 + config.num_to_forward_prefetch]
        preceding = forward[max(0, i - config.num_to_backward_prefetch) : i][::-1]
        if following:
            unit.set_modules_to_forward_prefetch([m for family in following for m in family])
        if preceding:
            unit.set_modules_to_backward_prefetch([m for family in preceding for m in family])
