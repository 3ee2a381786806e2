"""What the lower layers need to know of TorchRec. This file does not import it."""

from shardinit.adapters import Adapter

# The first row of each rank's shard of a ZCH table, as a persistent buffer.
BOUNDARIES = "_output_segments_tensor"


class TorchRecAdapter(Adapter):
    def describes_layout(self, name: str) -> bool:
        parts = name.split(".")
        return parts[-1] == BOUNDARIES and parts[-3:-2] == ["_managed_collision_modules"]
