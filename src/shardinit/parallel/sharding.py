"""`shard`: check everything, and only then change the model."""

import os
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy

from shardinit._torch import make_contiguous
from shardinit.adapters import ADAPTERS
from shardinit.model import named_modules, parameter_slots
from shardinit.parallel.config import ConfigLike, ShardConfig, as_config
from shardinit.parallel.experts import check_experts, expert_slots, shard_experts
from shardinit.parallel.mesh import DataRanks
from shardinit.parallel.owners import Slots, owner, units_above
from shardinit.parallel.replicas import replicate, unshardable
from shardinit.parallel.selection import Modules, Selection, is_under, select
from shardinit.parallel.units import inner_options, wrap_units

_Model = TypeVar("_Model", bound=nn.Module)


def shard(
    model: _Model,
    config: ConfigLike | object = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    mesh: DeviceMesh | None = None,
    strict: bool = True,
) -> _Model:
    """Apply FSDP2 to `model` in place. No value changes, and no weight is sent.

    Args:
        model: A deferred model, or one that has the same values on every rank.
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
        ConfigError: If the config is wrong, or does not fit the model or the ranks. The model is
            then unchanged.
        TypeError: If `model`, `config` or `mesh` has the wrong type.
        ValueError: If `model` is already sharded, is in DDP or is a container with no forward,
            if both `process_group` and `mesh` are given, or if this rank is not in the one given.
        RuntimeError: If there is no process group yet.

    Example:
        On every rank, after `init_process_group`:

        >>> model = shardinit.defer(nn.TransformerEncoderLayer, 8, 2)
        >>> model = shardinit.shard(model, {"sub_modules_to_wrap": ["linear1", "linear2"]})
        >>> report = shardinit.materialize(model, seed=0)
        >>> type(model.linear1.weight).__name__
        'DTensor'
    """
    if not isinstance(config, ShardConfig | Mapping | str | os.PathLike | None):
        _shard_by_library(model, config, is_placed=process_group is not None or mesh is not None)
        return model
    config = as_config(config, strict=strict)
    selection, options = prepare(model, config, process_group, mesh, strict=strict)
    wrap_units(model, selection, config, options)
    return model


def prepare(
    model: nn.Module,
    config: ShardConfig,
    process_group: dist.ProcessGroup | None,
    mesh: DeviceMesh | None,
    *,
    strict: bool,
) -> tuple[Selection, dict[str, Any]]:
    """All that comes before the units are wrapped: checks, meshes, replicas and experts.

    Returns the selected modules, and the keyword arguments of `fully_shard` for the units.
    """
    _check_model(model)
    selection, slots = (
        select(model, config, None if strict else warnings.warn),
        parameter_slots(model),
    )
    experts = selection.experts if config.expert_parallel_size > 1 else {}
    ranks = DataRanks.of(model, process_group, mesh)
    ranks.check(config)
    if config.expert_parallel_size > 1:
        check_experts(experts, slots, config)
    whole = _kept_whole(model, slots, selection, experts)

    options = _options(config, ranks.dense_mesh(config))
    for parameter, (slot, *_) in slots.items():
        if not parameter.is_contiguous():  # FSDP2 refuses those
            make_contiguous(slot.module, parameter)
    if whole:
        options["ignored_params"] = replicate(
            model, whole, selection.ignored, options["mesh"], options["mp_policy"]
        )
    if experts:
        expert_mesh = ranks.expert_mesh(config)
        for module in experts.values():
            shard_experts(module, expert_mesh, inner_options(options))
    return selection, options


def _shard_by_library(model: nn.Module, config: object, *, is_placed: bool) -> None:
    """Offer the config to each adapter. A library makes its own meshes, from all ranks."""
    _check_model(model)
    kind = type(config).__name__
    if is_placed or not any(adapter.shard(model, config) for adapter in ADAPTERS):
        other = "With process_group or mesh, config" if is_placed else "config"
        libraries = "" if is_placed else " (or transformers' DistributedConfig)"
        raise TypeError(f"{other} is a path, a mapping or a ShardConfig{libraries}, not {kind}.")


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


def _kept_whole(model: nn.Module, slots: Slots, selection: Selection, experts: Modules) -> Slots:
    done = {name for name, module in named_modules(model) if isinstance(module, FSDPModule)}
    split = {parameter for module in experts.values() for parameter in expert_slots(module)}
    dense = {p: held for p, held in slots.items() if not is_under(held[0].module_name, done)}
    dense = {p: held for p, held in dense.items() if p not in split}
    closed = {*selection.ignored, *experts}
    whole = {p for p, held in dense.items() if any(is_under(s.module_name, closed) for s in held)}
    units = [*selection.blocks.values(), *selection.aligned.values()]
    chains = units_above(model, dense, units)
    whole |= unshardable({p: owner(chains[p]) for p in dense if p not in whole})
    return {parameter: held for parameter, held in dense.items() if parameter in whole}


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
