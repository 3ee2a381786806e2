"""Lists of modules, such as experts, of which each rank may call different ones.

FSDP2 reduces only the gradients that a rank has. It would add one rank's gradient of one expert to
another rank's of another, or hang, unless it is told to send zeros for the rest.
"""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from shardinit._torch import child_dict, parameter_dict
from shardinit.messages import listed
from shardinit.model import join, named_modules, parents, without_indices
from shardinit.parallel.blocks import is_listed_expert
from shardinit.parallel.selection import Modules

_LISTS = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict


def reduce_unused(
    model: nn.Module, units: Collection[nn.Module], experts: Modules, whole: set[Tensor]
) -> None:
    """Make each of `units` that holds a list, or one of `experts`, reduce all its gradients."""
    can_reduce = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # from torch 2.13
    sharded = {name: m for name, m in named_modules(model) if isinstance(m, FSDPModule)}
    at_risk = []
    for name, module in named_modules(model):
        if not (isinstance(module, _LISTS) or name in experts) or _entries(module, whole) < 2:
            continue
        unit: Any = next(sharded[n] for n in (name, *parents(name)) if n in sharded)
        if unit not in units:
            continue
        if can_reduce:
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        elif is_listed_expert(join(name, "0")) and isinstance(module, _LISTS):
            at_risk.append(without_indices(name))
    if at_risk:
        warnings.warn(
            f"On torch {torch.__version__}, the gradients of {listed(dict.fromkeys(at_risk))} are "
            "wrong unless all ranks call the same experts in each step. Use torch 2.13 or newer, "
            "or list them in ignored_modules.",
            stacklevel=4,
        )


def _entries(container: nn.Module, whole: set[Tensor]) -> int:
    """How many of its parameters and children the unit around it shards."""
    own = [p for p in parameter_dict(container).values() if p is not None and p not in whole]
    children = [
        child
        for child in child_dict(container).values()
        if child is not None
        and not isinstance(child, FSDPModule)
        and any(parameter not in whole for parameter in child.parameters())
    ]
    return len(own) + len(children)
