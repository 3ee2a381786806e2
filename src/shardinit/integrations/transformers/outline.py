"""Find the transformers models in a module, as they were before sharding and wrapping."""

import sys
from typing import Any

from torch import nn

from shardinit._torch import child_dict
from shardinit.model import named_modules, parents


def pretrained_models(model: nn.Module) -> dict[str, Any]:
    """An outline of each outermost `PreTrainedModel` in `model`, by canonical name."""
    library = sys.modules.get("transformers.modeling_utils")  # without it, there is none
    found: dict[str, Any] = {}
    for path, module in named_modules(model) if library else ():
        is_outermost = found.keys().isdisjoint(parents(path))
        if library and isinstance(module, library.PreTrainedModel) and is_outermost:
            found[path] = _outline(module)
    return found


def _outline(model: nn.Module) -> nn.Module:
    """A shallow copy with no wrappers and with its own classes, for looking things up.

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
