"""`shard(model, DistributedConfig(...))`: transformers' own tensor, expert and FSDP plans."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit.deferred import is_deferred
from shardinit.errors import ConfigError
from shardinit.integrations.transformers import internals
from shardinit.layout import is_distributed
from shardinit.messages import listed
from shardinit.model import Slot, parameter_slots

_MESH_SIZES = ("pp_size", "dp_replicate_size", "fsdp_size", "tp_size")


def shard_by_config(model: Any, config: Any) -> bool:
    """Shard `model` as `from_pretrained` would, if `config` is a `DistributedConfig`."""
    library = sys.modules.get("transformers.distributed.configuration_utils")
    if library is None or not isinstance(config, library.DistributedConfig):
        return False
    if reason := internals.TABLE.why_too_old(internals.OLDEST_PLANS, "A DistributedConfig"):
        raise ConfigError(reason)
    _check_model(model)
    _check_sizes(config)
    prepare, apply = internals.PREPARE_PLANS.read(model), internals.APPLY_PLANS.read(model)
    config, _, meshes = prepare(config)
    attributes = [(owner, dict(vars(owner))) for owner in (model, model.config)]
    ties = [tied for tied in parameter_slots(model).values() if len(tied) > 1]
    _untie(ties)
    try:
        apply(model, config, meshes)
    except ValueError as error:
        if any(map(is_distributed, model.parameters())):
            raise ConfigError(f"{error} The model is partly sharded: defer a new one.") from error
        for owner, before in attributes:
            vars(owner).clear()
            vars(owner).update(before)
        for tied in ties:
            for slot in tied:
                slot.put(slot.tensor)
        raise ConfigError(str(error)) from error
    _tie_again(model, ties)
    return True


def _check_model(model: nn.Module) -> None:
    from transformers import PreTrainedModel

    if not isinstance(model, PreTrainedModel) or getattr(model, "peft_config", None):
        raise ConfigError(
            f"transformers' plans are for its own models, without adapters or wrappers, and do not "
            f"fit this {type(model).__name__}. Shard it with a sharding config, or with none."
        )
    if any(map(is_distributed, model.parameters())):
        raise ValueError("The model is already sharded. Shard a fresh one.")
    if not is_deferred(model):
        raise ValueError(
            "A DistributedConfig needs a deferred model. Build it with shardinit.defer, or pass "
            "distributed_config= to from_pretrained."
        )


def _check_sizes(config: object) -> None:
    sizes = {name: size for name in _MESH_SIZES if (size := getattr(config, name, None) or 1) > 1}
    needed = math.prod(sizes.values())
    if dist.is_initialized() and needed > 1 and needed != dist.get_world_size():
        product = " * ".join(f"{name}={size}" for name, size in sizes.items())
        raise ConfigError(
            f"The DistributedConfig needs {needed} ranks ({product}), and there are "
            f"{dist.get_world_size()}. Change its sizes, or the number of processes."
        )


def _untie(ties: Sequence[Sequence[Slot]]) -> None:
    """The plans expect a model as `from_pretrained` has it before loading, with no ties."""
    for first, *others in ties:
        for slot in others:
            if (slot.module, slot.path) != (first.module, first.path):
                slot.put(nn.Parameter(slot.tensor.detach(), slot.tensor.requires_grad))


def _tie_again(model: nn.Module, ties: Sequence[Sequence[Slot]]) -> None:
    modules = set(model.modules())  # a pipeline stage keeps only some
    kept = [here for tied in ties if (here := [s for s in tied if s.module in modules])]
    differing = [
        f"{first.name} and {slot.name}"
        for first, *others in kept
        for slot in others
        if _layout(slot.get()) != _layout(first.get())
    ]
    for first, *others in kept:
        for slot in others:
            slot.put(first.get())
    if differing:
        raise ConfigError(
            f"The plans split tied parameters in different ways: {listed(differing)}. Give both "
            'the same layout in tp_plan ("embedding_rowwise" goes with "colwise_gather_output"), '
            "and defer a new model."
        )


def _layout(tensor: Tensor) -> object:
    if not isinstance(tensor, DTensor):
        return None
    return tensor.device_mesh, tensor.placements
