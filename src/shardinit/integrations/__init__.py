"""All that is specific to another library."""

import importlib
from types import ModuleType

from shardinit.integrations import transformers

__all__ = ["transformers"]


def __getattr__(name: str) -> ModuleType:
    """Import `shardinit.integrations.torchrec`, and with it TorchRec, on first use."""
    if name == "torchrec":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
