"""Find the transformers models in a module, as they were before sharding and wrapping."""

import re
import sys
from typing import Any

import torch
from torch import nn

from shardinit._torch import child_dict
from shardinit.integrations.transformers import internals
from shardinit.model import join, named_modules, parents


def pretrained_models(model: nn.Module) -> dict[str, Any]:
    """Return an `unwrapped_copy` of each outermost `PreTrainedModel` in `model`, by its path."""
    library = sys.modules.get("transformers.modeling_utils")  # without it, there is none
    found: dict[str, Any] = {}
    for path, module in named_modules(model) if library else ():
        is_pretrained = library and isinstance(module, library.PreTrainedModel)
        if is_pretrained and found.keys().isdisjoint(parents(path)):
            found[path] = unwrapped_copy(module)
    return found


def float32_parameters(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """Return the names of the parameters that `from_pretrained(dtype=dtype)` would not cast."""
    names = []
    for path, unwrapped in pretrained_models(model).items() if dtype.itemsize == 2 else ():
        if pattern := float32_pattern(unwrapped, dtype):
            found = unwrapped.named_parameters(remove_duplicate=False)
            names += [join(path, name) for name, _ in found if pattern.search(name)]
    return names


def float32_pattern(model: Any, dtype: torch.dtype) -> re.Pattern[str] | None:
    """Return what finds the names that a `PreTrainedModel` lists as float32 under `dtype`."""
    lists = {
        torch.float16: (internals.FLOAT32_ALWAYS, internals.FLOAT32_UNDER_FLOAT16),
        torch.bfloat16: (internals.FLOAT32_ALWAYS,),
    }.get(dtype, ())
    globs = [glob for each in lists for glob in each.read(model) or ()]
    return re.compile("|".join(globs).replace("*", ".*")) if globs else None


def unwrapped_copy(model: nn.Module) -> nn.Module:
    """Return a shallow copy of `model` with no wrappers, and with the modules' original classes.

    transformers picks conversions by class name and module path. FSDP2 changes the one and
    checkpoint wrappers the other, and the conversions would silently not apply.
    """
    from torch.distributed.fsdp import FSDPModule

    copies: dict[str, nn.Module] = {}
    for path, module in dict(named_modules(model)).items():  # the innermost of a name comes last
        cls: Any = next(base for base in type(module).__mro__ if not issubclass(base, FSDPModule))
        copies[path] = object.__new__(cls)
        vars(copies[path]).update(vars(module), _modules={})
        if path:
            parent, _, name = path.rpartition(".")
            child_dict(copies[parent])[name] = copies[path]
    return copies[""]
