"""What the lower layers need to know of TorchRec. This file does not import it."""

from contextlib import AbstractContextManager

from shardinit.adapters import Adapter
from shardinit.integrations.torchrec.first_fill import marking_first_fills

# The first row of each rank's shard of a ZCH table, as a persistent buffer.
BOUNDARIES = "_output_segments_tensor"


class TorchRecAdapter(Adapter):
    def while_recording(self) -> AbstractContextManager[object]:
        return marking_first_fills()

    def describes_layout(self, name: str) -> bool:
        parts = name.split(".")
        return parts[-1] == BOUNDARIES and parts[-3:-2] == ["_managed_collision_modules"]
