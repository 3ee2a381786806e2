"""All that is specific to another library. Importing this imports none of those libraries."""

import importlib
from types import ModuleType

from shardinit.adapters import ADAPTERS
from shardinit.integrations.mixins import FSDP2Mixin, WeightInitMixin
from shardinit.integrations.transformers import TransformersAdapter

ADAPTERS.append(TransformersAdapter())


def __getattr__(name: str) -> ModuleType:
    """Import `shardinit.integrations.torchrec`, and with it TorchRec, on first use."""
    if name == "torchrec":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
