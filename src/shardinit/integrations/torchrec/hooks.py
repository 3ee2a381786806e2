"""What the lower layers need to know of TorchRec. This file does not import it."""

import sys
from collections.abc import Collection, Sequence

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.torchrec.internals import BOUNDARIES
from shardinit.materializing import Conversion
from shardinit.training import ShardedParts, State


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


def wrapped_model(model: nn.Module) -> nn.Module | None:
    """Return the model inside a `DistributedModelParallel`, unless FSDP has flattened it."""
    library = sys.modules.get("torchrec.distributed.model_parallel")
    if library is None or not isinstance(model, library.DistributedModelParallel):
        return None
    is_flat = any(isinstance(each, library.FullyShardedDataParallel) for each in model.children())
    return None if is_flat else model.module


def sharded_parts(stages: Sequence[nn.Module]) -> ShardedParts | None:
    if sys.modules.get("torchrec") is None:
        return None
    from shardinit.integrations.torchrec.resuming import find_parts

    return find_parts(stages)


def state_of(value: object, stages: Sequence[nn.Module]) -> State | None:
    if sys.modules.get("torchrec") is None:
        return None
    from shardinit.integrations.torchrec import optimizers

    return optimizers.state_of(value, stages)
