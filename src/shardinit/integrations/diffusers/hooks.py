"""diffusers' entries in the lists that `shardinit.integrations` fills."""

import re
import sys
from collections.abc import Collection
from dataclasses import replace

from torch import nn

from shardinit.integrations.diffusers import internals
from shardinit.materializing import Conversion
from shardinit.model import named_modules


def from_saved(model: nn.Module, saved: Conversion, wanted: Collection[str]) -> Conversion:
    """Mark the keys that a model's class tells `from_pretrained` to pass over."""
    library, unmatched = sys.modules.get(internals.MAY_BE_UNEXPECTED.module), dict(saved.unmatched)
    for path, module in named_modules(model) if library else ():
        if library and isinstance(module, library.ModelMixin):
            head = f"{path}." if path else ""
            for pattern in internals.MAY_BE_UNEXPECTED.read(module) or ():
                own = (key for key in saved.tensors if key.startswith(head))
                unmatched |= {key: None for key in own if re.search(pattern, key[len(head) :])}
    return replace(saved, unmatched=unmatched)
