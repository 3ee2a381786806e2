"""Open a checkpoint in any format as lazy tensors. Only headers are read."""

from shardinit.formats.checkpoints import Checkpoint, CheckpointLike, ExtraState
from shardinit.formats.float8 import FLOAT8_METHODS, dequantised
from shardinit.formats.hub import hub_failure, is_hub_name
from shardinit.formats.index import weight_map
from shardinit.formats.locate import open_checkpoint, open_pickle, open_safetensors
from shardinit.formats.safetensors_reader import DTYPES, FORMAT_KEY, FORMAT_VERSION
