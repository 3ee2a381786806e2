"""The wrappers that training libraries put around a whole model. This imports none of them.

accelerate returns DeepSpeed's engine, or torch's own wrappers, which canonical names see through.
"""

import sys

from torch import nn

from shardinit.internals import Table
from shardinit.model import named_modules

_REASON = "It holds the model to save as its `module`."
_WRAPPERS = (
    Table("lightning_fabric", known="2.6").add("wrappers:_FabricModule", _REASON),
    Table("lightning", known="2.6").add("fabric.wrappers:_FabricModule", _REASON),
    Table("deepspeed", known="0.20").add("runtime.engine:DeepSpeedEngine", _REASON),
)


def wrapped_model(model: nn.Module) -> nn.Module | None:
    """Return the model inside Fabric's wrapper or DeepSpeed's engine, also if that is compiled."""
    classes = tuple(each.get() for each in _WRAPPERS if each.module in sys.modules)
    roots = (module for path, module in (named_modules(model) if classes else ()) if not path)
    return next((root.module for root in roots if isinstance(root, classes)), None)
