"""TorchRec: sharded embedding tables whose values do not depend on the sharding plan."""

from shardinit.integrations.torchrec.filters import create_threshold_filter
from shardinit.integrations.torchrec.sharding import distribute

__all__ = ["create_threshold_filter", "distribute"]
