"""Write files beside a folder's contents, and put them in place only when all are on the disk."""

import contextlib
import fcntl
import filecmp
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from shardinit.errors import CheckpointError
from shardinit.messages import listed
from shardinit.storage.mounts import check_rename, check_room, refresh, sync_folder
from shardinit.storage.permissions import inherit_permissions, open_privately
from shardinit.storage.switching import SWITCH, is_placeholder, settle, switch
from shardinit.storage.urls import looks_like_url

_HIDDEN = ".shardinit-"
_PARTIAL = f"{_HIDDEN}partial-"  # new files
_PREVIOUS = f"{_HIDDEN}previous-"  # the files that they replace, where there are no links
_UNFINISHED = f"{_HIDDEN}unfinished"  # lists what a write into an empty folder is publishing
RESCUE_PREFIX = "rescued-state-dict-"  # of what a refused save wrote. It keeps no later one out.
_NO_CONTENT = _PARTIAL, _UNFINISHED, SWITCH, RESCUE_PREFIX, "lost+found", ".nfs"
_LOCK = "lock"

logger = logging.getLogger("shardinit")


def check_destination(folder: Path, *, force: bool) -> None:
    """Raise unless `folder` is new or empty, or may be overwritten."""
    if looks_like_url(folder):
        raise CheckpointError(
            f"{folder} is a URL. Name a folder in a mounted file system, and upload that."
        )
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Name a folder.")
    if folder.exists() and not force:
        names = _foreign_names(folder)
        if names:
            raise CheckpointError(
                f"{folder} is not empty ({listed(names)}). To replace its weights, pass force=True "
                "(on the command line, --force)."
            )


def check_clashes(folder: Path, clashes: Iterable[str]) -> None:
    """Raise if `folder` has any of `clashes`, which would make it open as another model."""
    if found := [name for name in clashes if (folder / name).exists()]:
        raise CheckpointError(
            f"{folder} holds {listed(found)}, so it would not open as this model. Remove that, "
            "or name another folder."
        )


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Turn an `OSError` in the block into a `CheckpointError` that names `folder`."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot write {folder}: {error}.") from error


@contextlib.contextmanager
def staging_in(folder: Path, nbytes: int, *, force: bool) -> Iterator[Path]:
    """Yield a hidden folder with room for `nbytes`, and keep other writers out of `folder`.

    It lies inside `folder`, so on its file system even if `folder` is a mount point.
    """
    with contextlib.ExitStack() as stack:
        last_of_all = stack.enter_context(contextlib.ExitStack())
        with writing(folder):
            refresh(folder)
            check_destination(folder, force=force)
            if not folder.exists():
                folder.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, folder)
            # Spelt as `glob` spells it. Since Python 3.12, `mkdtemp` makes the path absolute.
            staging = folder / Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=folder)).name
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            if stack.enter_context(_locked(staging)):
                for other in set(folder.glob(f"{_PARTIAL}*")) - {staging}:
                    _remove_leftover(other)
            check_destination(folder, force=force)  # another process may just have finished
            settle(folder)
            check_room(folder, nbytes)
            check_rename(staging)
            is_retry = (folder / _UNFINISHED).exists()
        try:
            yield staging
        except BaseException:
            if not is_retry:
                _remove_file(folder / _UNFINISHED)
            raise
        last_of_all.callback(_remove_file, folder / _UNFINISHED)  # until then, a retry is welcome


def staged(staging: Path, name: str) -> Path:
    """Return where the file `name` lies until it is published. No loader looks for its suffix."""
    return staging / f"{quote(name, safe='')}.partial"


@contextlib.contextmanager
def create_staged(staging: Path, name: str) -> Iterator[BinaryIO]:
    """Create the staged file `name`, for its owner alone. After the block, it is on the disk."""
    with (
        writing(staging.parent),
        open(staged(staging, name), "xb", opener=open_privately) as stream,
    ):
        yield stream
        stream.flush()
        os.fsync(stream.fileno())  # some file systems report a full disk only now


def overwrite_start(staging: Path, name: str, data: bytes) -> None:
    """Replace the first bytes of the staged file `name`, and put them on the disk."""
    with writing(staging.parent), open(staged(staging, name), "r+b") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def publish(
    staging: Path, names: Sequence[str], replaces: Mapping[str, Sequence[str]], *, force: bool
) -> None:
    """Move the staged files into the folder, or change nothing.

    `replaces` has the old weights that a name stands in for. Those and the files of the same names
    give way to the new files in one step. Where nothing gives way, the files appear in the order of
    `names`. Without `force`, what a killed call has published gives way too.
    """
    folder = staging.parent
    with writing(folder):
        if taken := [name for name in names if (folder / name).is_dir()]:
            raise CheckpointError(f"{folder / taken[0]} is a folder. Move it away.")
        outdated = [name for old in replaces.values() for name in old]
        outdated += [] if force else sorted(_unfinished_files(folder).keys() - {*names})
        # A config that has not changed stays, so that replacing a lone weights file is one rename.
        new = [name for name in names if name in outdated or not _is_unchanged(staging, name)]
        old = [name for name in dict.fromkeys(outdated + new) if os.path.lexists(folder / name)]
        for name in new:
            is_there = (folder / name).exists()
            models = [folder / each for each in ([name] if is_there else replaces.get(name, ()))]
            # The lock has the permissions that the system gives any new file.
            inherit_permissions(staged(staging, name), models, staged(staging, _LOCK))
        files = {name: staged(staging, name) for name in new}
        if not force:
            _note_unfinished(staging, files)
        moves = [(file, folder / name) for name, file in files.items()]
        if not old or (len(new) == 1 and old == new):
            _move_all(moves)
        elif not switch(folder, old, files):  # the old files step aside first, so none mix
            previous = folder / staging.name.replace(_PARTIAL, _PREVIOUS)
            _move_all([(folder / name, previous / name) for name in old] + moves)
    for parent in {(folder / name).parent for name in new}:
        sync_folder(parent)
    for replaced in folder.glob(f"{_PREVIOUS}*"):
        shutil.rmtree(replaced, ignore_errors=True)
        if replaced.name != staging.name.replace(_PARTIAL, _PREVIOUS):
            logger.info("Deleted %s, which a killed process left.", replaced)
    if overwritten := [name for name in old if name in new]:
        logger.info("Replaced in %s: %s.", folder, ", ".join(overwritten))
    if deleted := [name for name in old if name not in new]:
        logger.info("Deleted from %s: %s.", folder, ", ".join(deleted))


def _foreign_names(folder: Path) -> list[str]:
    """Return the names of all in `folder` that keeps a write without `force` out."""
    noted, ours = _noted(folder), _unfinished_files(folder)

    def is_foreign(path: Path) -> bool:
        name = path.relative_to(folder).as_posix()
        if any(each.startswith(f"{name}/") for each in noted) and path.is_dir():
            return any(map(is_foreign, path.iterdir()))
        return name not in ours and not is_placeholder(path)

    ignored = (*_NO_CONTENT, _PREVIOUS) if noted else _NO_CONTENT
    return sorted(
        p.name for p in folder.iterdir() if not p.name.startswith(ignored) and is_foreign(p)
    )


def _note_unfinished(staging: Path, files: Mapping[str, Path]) -> None:
    """Write down that `files` are about to be published, so that a retry may replace them."""
    folder = staging.parent
    versions = {name: [version] for name, version in _unfinished_files(folder).items()}
    for name, file in files.items():
        versions.setdefault(name, []).append(_version(file))
    with create_staged(staging, _UNFINISHED) as stream:
        stream.write(json.dumps(versions).encode())
    staged(staging, _UNFINISHED).replace(folder / _UNFINISHED)


def _noted(folder: Path) -> dict[str, list[list[int]]]:
    try:
        return dict(json.loads((folder / _UNFINISHED).read_bytes()))
    except (OSError, ValueError):  # then no file may be replaced
        return {}


def _unfinished_files(folder: Path) -> dict[str, list[int]]:
    """Return the version of each file that a killed call published, and nobody changed since."""
    noted = _noted(folder)
    inside = (name for name in noted if not os.path.isabs(name) and ".." not in Path(name).parts)
    versions = {name: _version(folder / name) for name in inside if (folder / name).is_file()}
    return {name: version for name, version in versions.items() if version in noted[name]}


def _version(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def _is_unchanged(staging: Path, name: str) -> bool:
    present = staging.parent / name
    return present.is_file() and filecmp.cmp(staged(staging, name), present, shallow=False)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            for parent in reversed([path for path in target.parents if not path.exists()]):
                undo.callback(_remove_if_empty, parent)
                parent.mkdir(0o700 if parent.name.startswith(_HIDDEN) else 0o777)
            if len(moves) > 1:  # a lone move has replaced the old file, and must stand
                undo.callback(_move_back, source, target)
            source.replace(target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):
        target.replace(source)


@contextlib.contextmanager
def _locked(staging: Path) -> Iterator[bool]:
    """Hold a lock that ends with the process. Yield whether the file system has locks."""
    with staged(staging, _LOCK).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            has_locks = True
        except BlockingIOError:
            raise CheckpointError(
                f"Another process is writing {staging.parent}. Wait for it, or name another folder."
            ) from None
        except OSError:  # as on Lustre without its flock option
            has_locks = False
        yield has_locks


def _remove_leftover(staging: Path) -> None:
    """Delete what a killed process left, but raise if that process is alive."""
    with contextlib.suppress(FileNotFoundError), _locked(staging):
        shutil.rmtree(staging, ignore_errors=True)
        logger.info("Deleted %s, which a killed process left.", staging)


def _remove_file(file: Path) -> None:
    with contextlib.suppress(OSError):
        file.unlink()


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
