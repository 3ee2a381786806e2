"""Open a checkpoint in any format as lazy tensors. Only headers are read.

    checkpoint = open_checkpoint("runs/a")  # a file, an index, a folder, a URL or a hub name
    weight = checkpoint.tensors["head.weight"].read()

The formats are safetensors, the pickles of `torch.save`, and `torch.distributed.checkpoint`. Each
has a reader that returns a `Checkpoint`, and `locate.py` chooses among them. `unpacked` turns
quantised codes with their scales into plain tensors.
"""

from shardinit.formats.checkpoints import Checkpoint, CheckpointLike, ExtraState
from shardinit.formats.index import weight_map
from shardinit.formats.keys import under_prefix, with_extra_state_as_tensors
from shardinit.formats.locate import (
    is_hub_name,
    open_all_safetensors,
    open_checkpoint,
    open_pickle,
    open_safetensors,
)
from shardinit.formats.packed import (
    CONFIG_FILES,
    Quantisation,
    Unpacked,
    is_quantisation_entry,
    may_be_packed,
    stated_in,
    unpacked,
    without_quantisation,
)
from shardinit.formats.safetensors_reader import (
    DTYPES,
    FORMAT_KEY,
    FORMAT_VERSION,
    STATE_DICT_METADATA,
)
from shardinit.formats.save_ids import BLANK_SAVE_ID, SAVE_ID_KEY, checksum_metadata, digest_of
