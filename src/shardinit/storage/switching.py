"""Replace several files of a folder in one atomic step.

No file system renames two files at once, so every name is first made a symbolic link that leads
through one more link, `current`. Replacing that one changes them all:

    config.json -> .shardinit-switch/current/config.json
    .shardinit-switch/current -> old, and then new

`old` has hard links to the files that were there. A name that only one side has dangles on the
other, and so is absent to a loader. Afterwards `settle` puts the files in place of their links.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardinit.storage.mounts import sync_folder

SWITCH = ".shardinit-switch"
_CURRENT = f"{SWITCH}/current"
_MAX_COPIED_BYTES = 6 * 10**9  # the other ranks wait meanwhile

logger = logging.getLogger("shardinit")


def switch(folder: Path, old: Sequence[str], new: Mapping[str, Path]) -> bool:
    """Replace the files named `old` by the files in `new`, which are moved, or change nothing.

    Return False, with nothing changed or moved, if the file system lacks the links for it.
    """
    home = folder / SWITCH
    try:
        if not _keep_old(folder, old):
            return False
        for name, file in new.items():
            file.replace(_place(folder, "new", name))
        _sync_all(home)
        for name in dict.fromkeys([*old, *new]):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            target = folder.resolve() / _CURRENT / name
            _link(home, folder / name, os.path.relpath(target, (folder / name).parent.resolve()))
        for parent in {(folder / name).parent for name in [*old, *new]}:
            sync_folder(parent)
        _link(home, folder / _CURRENT, "new")
        sync_folder(home)
    finally:
        try:
            settle(folder)
        except OSError as error:  # the folder opens all the same, through its links
            logger.warning("Keep %s until the next save removes it: %s.", home, error)
    return True


def settle(folder: Path) -> None:
    """Put the files of the current side in place of their links, also after a kill."""
    home = folder / SWITCH
    if not home.exists():
        return
    sides = home / "old", home / "new"
    names = {path.relative_to(side) for side in sides for path in side.rglob("*")}
    for name in sorted(names):
        if _is_our_link(folder / name):
            if os.path.lexists(file := folder / _CURRENT / name):
                file.replace(folder / name)
            else:
                (folder / name).unlink()
    for parent in {(folder / name).parent for name in names}:
        sync_folder(parent)
    shutil.rmtree(home, ignore_errors=True)  # NFS keeps a file that someone has open


def is_placeholder(path: Path) -> bool:
    """Return whether `path` only holds the place of a file that the other side of a switch has."""
    return _is_our_link(path) and not path.exists()


def _keep_old(folder: Path, names: Sequence[str]) -> bool:
    """Make the side `old`, and make it current. Return whether the file system can."""
    try:
        (folder / SWITCH).mkdir(exist_ok=True)
        _link(folder / SWITCH, folder / _CURRENT, "old")
        to_copy = {}
        for name in names:
            file, kept = folder / name, _place(folder, "old", name)
            if file.is_symlink():  # as in the hub's cache. A relative target would not hold there.
                kept.symlink_to(file.resolve())
                continue
            try:
                kept.hardlink_to(file)
            except OSError:
                to_copy[file] = kept
        if sum(file.stat().st_size for file in to_copy) > _MAX_COPIED_BYTES:
            return False
        for file, kept in to_copy.items():
            kept.touch(0o600)
            shutil.copy2(file, kept)
            with kept.open("rb") as copy:
                os.fsync(copy.fileno())
    except OSError:
        return False
    return True


def _place(folder: Path, side: str, name: str) -> Path:
    """Return where `side` keeps the file `name`, in subfolders as private as the folder's own."""
    for subfolder in reversed(Path(name).parents):
        own = folder / subfolder
        mode = own.stat().st_mode & 0o777 if own.exists() else 0o777
        (folder / SWITCH / side / subfolder).mkdir(mode | 0o700, exist_ok=True)
    return folder / SWITCH / side / name


def _link(home: Path, path: Path, target: str) -> None:
    """Make `path` a symbolic link in one step, whatever it was before."""
    with contextlib.suppress(FileNotFoundError):
        (home / "link").unlink()
    (home / "link").symlink_to(target)
    (home / "link").replace(path)


def _is_our_link(path: Path) -> bool:
    try:
        return f"{_CURRENT}/" in os.readlink(path)
    except OSError:  # it is no link
        return False


def _sync_all(home: Path) -> None:
    for subfolder, _, _ in os.walk(home):
        sync_folder(Path(subfolder))
