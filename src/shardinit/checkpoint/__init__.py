"""Read windows of saved tensors through a key mapping, and write safetensors.

A *run* is a range of bytes in a file. A *request* is the runs that one thread fetches in turn. A
*part* is what one rank saved of a tensor. A *stamp* stands for one version of a file.
"""

from shardinit.checkpoint.agreement import check_same_files
from shardinit.checkpoint.hub import hub_failure, is_hub_name
from shardinit.checkpoint.keys import KeyMap, clash, renamed, suggest_key_map
from shardinit.checkpoint.locate import open_pickle, open_safetensors, open_saved
from shardinit.checkpoint.saved import Checkpoint, ExtraState
from shardinit.checkpoint.staging import check_clashes, check_destination, staging_in
from shardinit.checkpoint.urls import is_url
from shardinit.checkpoint.writer import (
    MAX_FILE_BYTES,
    Contents,
    contents_of,
    finish_folder,
    write_folder,
    write_weights,
)
