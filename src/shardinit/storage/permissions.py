"""Give a new file the permissions of the files that it replaces."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path


def open_privately(path: str, flags: int) -> int:
    """Open a new file that only its owner can read. This is an `opener` for `open`."""
    return os.open(path, flags, 0o600)


def inherit_permissions(file: Path, replaced: Sequence[Path], default: Path) -> None:
    """Give `file` the permissions that all of `replaced` share or, if none exists, `default`'s.

    It also gets the owner and the group of the first, where this process may set them.
    """
    olds = [path.stat() for path in replaced if path.exists()] or [default.stat()]
    now = file.stat()
    for owner, group in ((-1, olds[0].st_gid), (olds[0].st_uid, -1)):
        if owner not in (-1, now.st_uid) or group not in (-1, now.st_gid):
            with contextlib.suppress(OSError):  # it takes a member of the group, or root
                os.chown(file, owner, group)
    now, mode = file.stat(), 0o777
    for old in olds:
        mode &= old.st_mode
        if old.st_gid != now.st_gid:  # this group's members were among the others
            mode &= ~stat.S_IRWXG | (old.st_mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(now.st_mode) != mode:  # a mounted bucket has one mode, and refuses chmod
        file.chmod(mode)
