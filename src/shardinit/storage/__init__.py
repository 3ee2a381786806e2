"""Local files and URLs: read windows of the tensors in them, and replace files safely.

A *run* is a range of bytes in a file. A *request* is the runs that one thread fetches in turn. A
*part* is what one rank saved of a tensor. A *stamp* stands for one version of a file.
"""

from shardinit.storage.files import File, stamp_of
from shardinit.storage.parts import Parts
from shardinit.storage.reads import in_files, parallel_map
from shardinit.storage.staging import (
    check_clashes,
    check_destination,
    create_staged,
    publish,
    staging_in,
    writing,
)
from shardinit.storage.stored import Index, InOneFile, Position, Stored, span
from shardinit.storage.urls import AccessDeniedError, AnyPath, Url, as_path, is_url, open_file
