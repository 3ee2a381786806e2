"""What the lower layers need to know of TorchRec. This file does not import it."""

import sys
from collections.abc import Collection

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.torchrec.internals import BOUNDARIES
from shardinit.materializing import Conversion


def refuse_sharded(model: nn.Module, saved: Conversion, wanted: Collection[str]) -> Conversion:
    """Refuse a model that TorchRec has sharded: its parameters are shards without offsets."""
    types = sys.modules.get("torchrec.distributed.types")
    if types and any(isinstance(module, types.ShardedModule) for module in model.modules()):
        raise CheckpointError(
            "TorchRec has already sharded this model's tables, so they cannot be loaded here. "
            "Pass checkpoint= to distribute. To load only dense layers, call load on those."
        )
    return saved


def describes_layout(name: str) -> bool:
    parts = name.split(".")
    return parts[-1] == BOUNDARIES.name and parts[-3:-2] == ["_managed_collision_modules"]
