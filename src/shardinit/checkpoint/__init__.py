"""Read windows of saved tensors through a key mapping, and write safetensors."""

from shardinit.checkpoint.agreement import check_same_files
from shardinit.checkpoint.keys import KeyMap, clash, renamed, suggest_key_map
from shardinit.checkpoint.locate import is_hub_name, open_saved
from shardinit.checkpoint.saved import Checkpoint, ExtraState, Saved, in_memory
from shardinit.checkpoint.writer import MAX_FILE_BYTES, check_destination, write_folder
