"""What differs between mounted file systems: their sizes, renames, caches and syncs."""

import contextlib
import os
import shutil
from pathlib import Path

from shardinit.errors import CheckpointError


def check_room(folder: Path, nbytes: int) -> None:
    """Raise if `folder` has less than `nbytes` free. Mounted buckets report no size, and pass."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return
    if usage.total and usage.free < nbytes:
        raise CheckpointError(
            f"The weights take {nbytes:,} bytes, but {folder} has only {usage.free:,} free."
        )


def check_rename(staging: Path) -> None:
    """Raise unless a file in the empty folder `staging` can take another one's name."""
    first, second = staging / "first.partial", staging / "second.partial"
    for file in first, second:
        file.write_bytes(b"")
    try:
        first.replace(second)
    except OSError as error:
        raise CheckpointError(
            f"The file system of {staging.parent} cannot rename files ({error.strerror}), so a "
            "model cannot be put there in one step. Save to a local disk, and copy that folder."
        ) from error


def refresh(path: Path) -> None:
    """Make an NFS client forget that `path`, or anything in it, was not found.

    It remembers that for up to a minute after another machine has made the file. Opening a folder
    makes it ask the server about that folder again.
    """
    for folder in [*reversed(path.absolute().parents), path]:
        with contextlib.suppress(OSError):  # whoever uses the path reports what is wrong
            os.scandir(folder).close()


def sync_folder(folder: Path) -> None:
    """Put the names in `folder` on the disk."""
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
