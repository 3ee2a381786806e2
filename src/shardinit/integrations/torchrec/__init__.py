"""TorchRec: sharded embedding tables whose values do not depend on the sharding plan.

    model = distribute(shardinit.defer(Model), seed=0)  # in place of DistributedModelParallel

A *collection* is a module that holds tables. A zero-collision-hash (ZCH) table also has an *id
map*: the buffers that say which id has which row. TorchRec is imported with the first public name.
"""

import importlib
from typing import TYPE_CHECKING

from shardinit.integrations.torchrec.first_fill import GATES
from shardinit.integrations.torchrec.hooks import (
    describes_layout,
    refuse_sharded,
    sharded_parts,
    state_of,
    wrapped_model,
)

if TYPE_CHECKING:
    from shardinit.integrations.torchrec.caches import empty_caches
    from shardinit.integrations.torchrec.filters import create_threshold_filter
    from shardinit.integrations.torchrec.sharding import distribute

__all__ = ["create_threshold_filter", "distribute", "empty_caches"]

_MODULES = {
    "create_threshold_filter": "filters",
    "distribute": "sharding",
    "empty_caches": "caches",
}


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
