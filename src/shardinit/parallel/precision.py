"""Parameters that a model's class keeps in float32, such as a router's, under `param_dtype`.

FSDP2 casts all of a unit's parameters alike. So these either make up a unit, or stay whole.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardinit.model import is_under, named_modules
from shardinit.parallel.config import Modules
from shardinit.parallel.optional import optional_modules
from shardinit.parallel.owners import Slots
from shardinit.parallel.selection import Selection

# Smaller layers stay whole, which also serves a model that reads their weights without a call.
MIN_UNIT_NUMEL = 2**22

# Each model library's part of `float32_names`.
FLOAT32_FINDERS: list[Callable[[nn.Module, torch.dtype], Collection[str]]] = []


def float32_names(model: nn.Module, dtype: torch.dtype) -> set[str]:
    """Return the canonical names of the parameters that their library does not cast to `dtype`."""
    return {name for find in FLOAT32_FINDERS for name in find(model, dtype)}


def kept_in_float32(model: nn.Module, slots: Slots, dtype: torch.dtype | None) -> set[Tensor]:
    """Return the float32 parameters that must not be cast to `dtype`."""
    if dtype is None or dtype.itemsize >= torch.float32.itemsize:
        return set()
    names = float32_names(model, dtype)
    return {
        parameter
        for parameter, held in slots.items()
        if parameter.dtype == torch.float32 and any(slot.name in names for slot in held)
    }


def float32_units(
    model: nn.Module, kept: Slots, selection: Selection, closed: Collection[str]
) -> Modules:
    """Return the units and large layers whose parameters are all kept, and tied to no other."""
    if not kept:
        return {}
    chosen = {*selection.blocks.values(), *selection.aligned.values()}
    optional = optional_modules(model)
    units: Modules = {}
    for name, module in named_modules(model):
        is_large = _is_large_layer(module) and not is_under(name, optional)
        is_wanted = module in chosen or (is_large and not is_under(name, units))
        if name and is_wanted and not is_under(name, closed) and _has_only(name, module, kept):
            units.setdefault(name, module)
    return units


def uncast(options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the options of `fully_shard`, without the cast."""
    return {**options, "mp_policy": dataclasses.replace(options["mp_policy"], param_dtype=None)}


def _is_large_layer(module: nn.Module) -> bool:
    is_layer = type(module) in (nn.Linear, nn.Embedding)  # attention never calls its subclass
    return is_layer and sum(p.numel() for p in module.parameters()) >= MIN_UNIT_NUMEL


def _has_only(name: str, module: nn.Module, kept: Slots) -> bool:
    parameters = list(module.parameters())
    return bool(parameters) and all(
        p in kept and p.ndim and all(is_under(slot.module_name, {name}) for slot in kept[p])
        for p in parameters
    )
