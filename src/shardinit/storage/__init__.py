"""Local files, URLs and the hub: read windows of the tensors in files, and replace files safely.

This package knows no file format. A format's reader opens a file, parses its header, and says where
each tensor lies. The result is a `LazyTensor`, whose reads go through one pool of threads:

    file = open_file(as_path("s3://bucket/weights.bin"))
    tensor = in_files(key, shape, dtype, Stored(file, start, strides, dtype), file.stamp)

A *run* is a range of bytes in a file. A *request* is the runs that one thread fetches in turn. A
*part* is what one rank saved of a tensor. A *stamp* stands for one version of a file.
"""

from shardinit.storage.files import File, stamp_of
from shardinit.storage.hub import (
    HubBusyError,
    HubFiles,
    ask_hub,
    download,
    download_beside,
    hub_failure,
    is_repository_name,
    retried_download,
)
from shardinit.storage.mounts import refresh, sync_folder
from shardinit.storage.reads import in_files
from shardinit.storage.staging import (
    RESCUE_PREFIX,
    check_clashes,
    check_destination,
    create_staged,
    overwrite_start,
    publish,
    staging_in,
    writing,
)
from shardinit.storage.stored import (
    Index,
    InFiles,
    InOneFile,
    Parts,
    Position,
    Stored,
    WindowRead,
    span,
)
from shardinit.storage.switching import is_placeholder
from shardinit.storage.urls import (
    AccessDeniedError,
    AnyPath,
    Url,
    as_path,
    is_url,
    looks_like_url,
    open_file,
)
from shardinit.storage.workers import parallel_map
