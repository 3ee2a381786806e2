"""Refuse trainable parameters that were put into a unit after it was sharded, such as adapters.

FSDP2 does not know them, so nothing averages their gradients, and each rank trains its own copy.
"""

import functools
import weakref
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardinit._torch import child_dict, fsdp_shards, own_class, parameter_dict, uncompiled
from shardinit.messages import listed
from shardinit.model import Slot, is_under, named_modules, registered_slots

# For each module of a model that we sharded, the parameters that it had then.
_KNOWN: weakref.WeakKeyDictionary[nn.Module, Collection[str]] = weakref.WeakKeyDictionary()
_ADVICE = (
    "Nothing averages their gradients, so the ranks would drift apart. Add them before shard, as "
    "in defer(lambda: get_peft_model(build(), config)), or freeze them."
)


def guard_added_parameters(model: nn.Module) -> None:
    """Make each unit look for new parameters in every forward that has gradients."""
    fresh = [m for m in model.modules() if isinstance(m, FSDPModule) and m not in _KNOWN]
    for module in model.modules():
        _KNOWN.setdefault(module, frozenset(parameter_dict(module)))
    for unit in fresh:
        unit.register_forward_pre_hook(functools.partial(_check_unit, model), prepend=True)


def refuse_added_parameters(model: nn.Module, ignored: Collection[str] = ()) -> None:
    """Raise if a unit has trainable parameters whose gradients nothing would average."""
    units = {name: m for name, m in named_modules(model) if isinstance(m, FSDPModule)}
    if not units or dist.get_world_size() == 1:
        return
    ours = {name for name, unit in units.items() if unit in _KNOWN}
    loose = [slot for slot in unmanaged_slots(model) if is_under(slot.module_name, units)]
    if late := [slot.name for slot in loose if is_under(slot.module_name, ours)]:
        raise ValueError(
            f"Trainable parameters were added to modules that are already sharded: "
            f"{listed(late)}. {_ADVICE}"
        )
    if left := [slot.name for slot in loose if not is_under(slot.module_name, ignored)]:
        raise ValueError(
            "Modules that are already sharded hold trainable parameters that FSDP2 does not "
            f"manage: {listed(left)}. Nothing averages their gradients, so the ranks would drift "
            "apart. Add them before fully_shard, freeze them, or list their modules in "
            "ignored_modules, which keeps them whole and averages their gradients."
        )


def unmanaged_slots(model: nn.Module) -> list[Slot]:
    """Return the plain trainable parameters that we, FSDP2 and DDP all do not know."""
    managed = fsdp_shards(model)
    in_ddp = {
        name
        for name, module in named_modules(model)
        if isinstance(module, nn.parallel.DistributedDataParallel)
    }
    return [
        slot
        for slot in registered_slots(model)
        if _is_new(slot.module, slot.path, slot.tensor)
        and id(slot.tensor) not in managed
        and not is_under(slot.module_name, in_ddp)
    ]


def _is_new(module: nn.Module, path: str, tensor: torch.Tensor | None) -> bool:
    if tensor is None or path in _KNOWN.get(module, ()):
        return False
    return own_class(tensor) is nn.Parameter and tensor.requires_grad


@uncompiled
def _check_unit(model: nn.Module, unit: nn.Module, args: object) -> None:
    if torch.is_grad_enabled() and _has_new(unit):
        refuse_added_parameters(model)
        _remember_trained(model)


def _has_new(unit: nn.Module) -> bool:
    """Search `unit` for a new trainable parameter. The units inside it have their own hooks."""
    waiting, seen = [unit], {id(unit)}
    while waiting:
        module = waiting.pop()
        for path, parameter in parameter_dict(module).items():
            if _is_new(module, path, parameter):
                return True
        for child in child_dict(module).values():
            if child is not None and id(child) not in seen and not isinstance(child, FSDPModule):
                seen.add(id(child))
                waiting.append(child)
    return False


def _remember_trained(model: nn.Module) -> None:
    """Accept the trainable parameters that passed the check. Frozen ones may yet be unfrozen."""
    for slot in registered_slots(model):
        if _is_new(slot.module, slot.path, slot.tensor):
            _KNOWN[slot.module] = {*_KNOWN.get(slot.module, ()), slot.path}
