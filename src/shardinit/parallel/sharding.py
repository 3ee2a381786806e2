"""`shard`: check everything, and only then change the model."""

import dataclasses
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from shardinit._torch import (
    check_reduction_hooks,
    inheriting_timeout,
    interrupt_safe,
    make_contiguous,
    no_subclass_functions,
    wrapping_quickly,
)
from shardinit.collector import paused_collector
from shardinit.model import is_under, named_modules, parameter_slots
from shardinit.parallel.adapted import with_adapters
from shardinit.parallel.agreement import require_same_sharding
from shardinit.parallel.config import ConfigLike, Modules, ShardConfig, as_config, settings
from shardinit.parallel.experts import check_experts, expert_slots, shard_experts
from shardinit.parallel.first_replica import take_first_replica_, unsharded_replicas
from shardinit.parallel.mesh import DataRanks, calling_ranks
from shardinit.parallel.owners import Slots, owner, units_above
from shardinit.parallel.precision import float32_units, kept_in_float32, uncast
from shardinit.parallel.quantised import check_can_be_cut
from shardinit.parallel.runtime import (
    allow_unused_parameters,
    guard_added_parameters,
    refuse_added_parameters,
    replicate,
    unmanaged_slots,
    unshardable,
    watch_foreign_units,
)
from shardinit.parallel.selection import Selection, select, warn_of_large_root
from shardinit.parallel.units import inner_options, wrap_units
from shardinit.ranks import Ranks

_Model = TypeVar("_Model", bound=nn.Module)

# For each library with its own kind of config: shard the model and return True, if it is that kind.
SHARDERS: list[Callable[[nn.Module, object], bool]] = []

Sharding = Callable[[nn.Module], nn.Module]
_SHARDINGS: weakref.WeakKeyDictionary[nn.Module, Sharding] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Parts:
    """What happens to a model's parameters before its units are wrapped."""

    slots: Slots
    synced: Slots  # all but those that are sharded already, or are frozen and stay whole
    whole: Slots
    experts: Modules
    in_float32: set[Tensor]
    float32_units: Modules


@interrupt_safe
def shard(
    model: _Model,
    config: ConfigLike | object = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    mesh: DeviceMesh | None = None,
    strict: bool = True,
) -> _Model:
    """Apply FSDP2 to `model` in place.

    The ranks compare their configs and models in five small all-reduces. If one fails, all raise.
    Parameters and buffers that have values take the first rank's, and are sent only if they differ.

    Args:
        model: A deferred model, or one that has values.
        config: A YAML path, a mapping or a `ShardConfig`. By default, each repeated block is
            sharded over all ranks. transformers' `DistributedConfig` applies that library's own
            plans, over all ranks.
        process_group: The ranks to shard over, which all make this call. By default, all ranks.
        mesh: In place of `process_group`, the data-parallel part of a mesh of your own: one axis,
            or two named ones for HSDP (replicate, then shard).
        strict: If false, unknown keys and patterns that match nothing only warn.

    Returns:
        `model`.

    Raises:
        ConfigError: If the config is wrong, does not fit the model or the ranks, or differs
            between ranks. The model is then unchanged.
        RecordingError: If the ranks differ in the model's parameters, or in their order.
        TypeError: If `model`, `config` or `mesh` has the wrong type.
        ValueError: If `model` is already sharded, is in DDP or is a container with no forward,
            if parameters were added to a part that is sharded, if both `process_group` and `mesh`
            are given, or if this rank is not in the one given.
        RuntimeError: If there is no process group yet.
        Error: If this torch is not supported.

    Examples:
        On every rank, after `init_process_group`:

        >>> model = shardinit.defer(nn.TransformerEncoderLayer, 8, 2)
        >>> model = shardinit.shard(model, {"sub_modules_to_wrap": ["linear1", "linear2"]})
        >>> report = shardinit.materialize(model, seed=0)
        >>> type(model.linear1.weight).__name__
        'DTensor'
    """
    everyone = calling_ranks(process_group, mesh)
    with everyone.fail_together():
        own = None
        if isinstance(config, ShardConfig | Mapping | str | os.PathLike | None):
            own = as_config(config, strict=strict)
        elif process_group is not None or mesh is not None:
            raise TypeError(
                "With process_group or mesh, config is a path, a mapping or a ShardConfig, "
                f"not {type(config).__name__}."
            )
    if own is None:
        _shard_by_library(model, config, everyone)
    else:
        with paused_collector():
            selection, options = prepare(model, own, process_group, mesh, strict=strict)
            with everyone.fail_together():
                wrap_units(model, selection, own, options)
    _SHARDINGS[model] = functools.partial(
        shard, config=own or config, process_group=process_group, mesh=mesh, strict=strict
    )
    return model


def sharding_of(model: nn.Module) -> Sharding | None:
    """Return a function that shards another model as `shard` did this one, if it did."""
    return _SHARDINGS.get(model)


def prepare(
    model: nn.Module,
    config: ShardConfig,
    process_group: dist.ProcessGroup | None,
    mesh: DeviceMesh | None,
    *,
    strict: bool,
) -> tuple[Selection, dict[str, Any]]:
    """Do all that comes before the units are wrapped: checks, meshes, replicas and experts.

    Returns the selected modules, and the keyword arguments of `fully_shard` for the units.
    """
    everyone = calling_ranks(process_group, mesh)
    with everyone.fail_together() as has_live:
        _check_model(model)
        has_live.is_set = bool(live := unsharded_replicas(model, everyone))
        selection = select(model, config, None if strict else warnings.warn)
        refuse_added_parameters(model, selection.ignored)
        ranks = DataRanks.of(model, process_group, mesh)
        ranks.check(config)
        check_reduction_hooks()
        with no_subclass_functions():
            parts = _divide(model, selection, config)
    with no_subclass_functions():
        require_same_sharding(
            {**settings(config), "device": ranks.device_type}, parts.synced, everyone
        )
    if has_live.is_set:
        take_first_replica_(live, everyone)

    options = _options(config, ranks.dense_mesh(config))
    if options["mesh"].shape[-1] > 1:
        warn_of_large_root(model, selection, config)
    expert_meshes = ranks.expert_meshes(config) if parts.experts else None
    with everyone.fail_together(), wrapping_quickly():
        watch_foreign_units(model, ranks.ranks)
        for parameter, (slot, *_) in parts.slots.items():
            if not parameter.is_contiguous():  # FSDP2 refuses those
                make_contiguous(slot.module, parameter)
        if parts.whole:
            dense_mesh, policy = options["mesh"], options["mp_policy"]
            options["ignored_params"] = replicate(
                model, parts.whole, selection.ignored, dense_mesh, policy, parts.in_float32
            )
        for module in parts.experts.values():
            assert expert_meshes is not None
            shard_experts(module, expert_meshes, inner_options(options), config, parts.in_float32)
        for module in reversed(parts.float32_units.values()):  # children first
            fully_shard(module, **uncast(inner_options(options)))
        units = [*parts.experts.values(), *parts.float32_units.values()]
        allow_unused_parameters(model, units, options["mesh"])
    return selection, options


def _shard_by_library(model: nn.Module, config: object, everyone: Ranks) -> None:
    """Offer the config to each library. A library makes its own meshes, from all ranks."""
    kind = type(config).__name__
    with everyone.fail_together() as has_live:
        _check_model(model)
        has_live.is_set = bool(live := unsharded_replicas(model, everyone))
        refuse_added_parameters(model)
        check_reduction_hooks()
    fields = vars(config) if dataclasses.is_dataclass(config) else {}
    plain = {k: v for k, v in fields.items() if isinstance(v, int | str | dict | list | None)}
    require_same_sharding({"kind": kind, **plain}, parameter_slots(model), everyone)
    if has_live.is_set and fields:  # any other config is refused below
        take_first_replica_(live, everyone)
    with wrapping_quickly(), ExitStack() as patches:
        for group in everyone.groups:
            patches.enter_context(inheriting_timeout(group))
        if any(sharder(model, config) for sharder in SHARDERS):
            guard_added_parameters(model)
            watch_foreign_units(model, range(dist.get_world_size() if dist.is_initialized() else 1))
            return
    raise TypeError(
        "config is a path, a mapping, a ShardConfig or transformers' DistributedConfig, "
        f"not {kind}."
    )


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard takes an nn.Module, not {type(model).__name__}.")
    roots = [module for name, module in named_modules(model) if not name]
    if any(isinstance(m, FSDPModule | nn.parallel.DistributedDataParallel) for m in roots):
        raise ValueError("The model is already sharded or wrapped in DDP. Shard a fresh one.")
    if (
        isinstance(model, nn.ModuleList | nn.ModuleDict)
        and type(model).forward is nn.Module.forward
    ):
        raise ValueError(f"A {type(model).__name__} has no forward. Shard each of its modules.")


def _divide(model: nn.Module, selection: Selection, config: ShardConfig) -> _Parts:
    """Sort the parameters into whole, split and float32 ones, without changing the model.

    Raises `ConfigError` for experts that cannot be split.
    """
    slots = parameter_slots(model)
    experts: Modules = {}
    if config.expert_parallel_size > 1:
        experts = with_adapters(model, selection.experts, config)
        check_experts(experts, slots, config)
    done = {name for name, module in named_modules(model) if isinstance(module, FSDPModule)}
    loose = {slot.tensor for slot in unmanaged_slots(model)} if done else set()
    fresh = {
        p: held
        for p, held in slots.items()
        if p in loose or not is_under(held[0].module_name, done)
    }
    split = {parameter for module in experts.values() for parameter in expert_slots(module)}
    closed = {*selection.ignored, *experts}

    in_float32 = kept_in_float32(model, fresh, config.param_dtype)
    kept = {parameter: slots[parameter] for parameter in in_float32}
    own_units = float32_units(model, kept, selection, {*closed, *done})

    dense = {
        p: held
        for p, held in fresh.items()
        if p not in split and not is_under(held[0].module_name, own_units)
    }
    whole = {p for p, held in dense.items() if any(is_under(s.module_name, closed) for s in held)}
    whole |= in_float32
    units = [*selection.blocks.values(), *selection.aligned.values()]
    chains = units_above(model, dense, units)
    whole |= unshardable({p: owner(chains[p]) for p in dense if p not in whole})
    whole_slots = {parameter: held for parameter, held in dense.items() if parameter in whole}
    check_can_be_cut({p: held for p, held in fresh.items() if p not in whole_slots})
    synced = {p: held for p, held in fresh.items() if p.requires_grad or p not in whole_slots}
    return _Parts(slots, synced, whole_slots, experts, in_float32, own_units)


def _options(config: ShardConfig, mesh: DeviceMesh) -> dict[str, Any]:
    can_pin = mesh.device_type != "cpu" and torch.accelerator.is_available()
    offload = CPUOffloadPolicy(pin_memory=config.pin_memory and can_pin)
    return {
        "mesh": mesh,
        "reshard_after_forward": config.reshard_after_forward,
        "offload_policy": offload if config.offload_to_cpu else OffloadPolicy(),
        "mp_policy": MixedPrecisionPolicy(
            param_dtype=config.param_dtype,
            reduce_dtype=config.reduce_dtype,
            output_dtype=config.output_dtype,
            cast_forward_inputs=config.cast_forward_inputs,
        ),
    }
