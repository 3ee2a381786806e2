"""All that is specific to another library. Importing this imports none of those libraries."""

import importlib.util
from types import ModuleType

from shardinit.adapters import ADAPTERS
from shardinit.integrations.diffusers import DiffusersAdapter
from shardinit.integrations.loaders import FilesAdapter, ThreadsAdapter
from shardinit.integrations.mixins import FSDP2Mixin, WeightInitMixin
from shardinit.integrations.peft import PeftAdapter
from shardinit.integrations.torchrec import TorchRecAdapter
from shardinit.integrations.transformers import TransformersAdapter

ADAPTERS.extend(
    [
        FilesAdapter(),
        ThreadsAdapter(),
        TransformersAdapter(),
        DiffusersAdapter(),
        PeftAdapter(),
        TorchRecAdapter(),
    ]
)


def __getattr__(name: str) -> ModuleType:
    """Import `shardinit.integrations.NAME`, and with it that library, on first use."""
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
