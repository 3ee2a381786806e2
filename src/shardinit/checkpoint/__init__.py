"""Read windows of saved tensors through a key mapping, and write safetensors."""

from shardinit.checkpoint.keys import KeyMap
from shardinit.checkpoint.lazy import Lazy
from shardinit.checkpoint.locate import open_saved
from shardinit.checkpoint.saved import Checkpoint, Saved
from shardinit.checkpoint.tracing import Tracer
from shardinit.checkpoint.writer import Entry, write_folder

__all__ = ["Checkpoint", "Entry", "KeyMap", "Lazy", "Saved", "Tracer", "open_saved", "write_folder"]
