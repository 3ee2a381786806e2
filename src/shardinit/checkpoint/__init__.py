"""Read windows of saved tensors through a key mapping, and write safetensors."""

from shardinit.checkpoint.keys import KeyMap, clash, renamed, suggest_key_map
from shardinit.checkpoint.lazy import Held, Lazy
from shardinit.checkpoint.locate import is_hub_name, open_saved
from shardinit.checkpoint.saved import Checkpoint, saved_in
from shardinit.checkpoint.tracing import Tracer
from shardinit.checkpoint.writer import (
    MAX_FILE_BYTES,
    TensorToWrite,
    check_destination,
    write_folder,
)
