"""The folder of a run. A step enters it by one rename, and leaves it by one. No collectives."""

import contextlib
import errno
import fcntl
import itertools
import logging
import re
import shutil
import uuid
from pathlib import Path
from typing import BinaryIO

from shardinit.errors import CheckpointError
from shardinit.storage import sync_folder, writing
from shardinit.training.state_folders import has_state
from shardinit.training.weights import STATE_FOLDER

_STEP = re.compile(r"step-(\d{8}|[1-9]\d{8,})", re.ASCII)
_UNFINISHED = ".unfinished-step-"  # being written, or being deleted
_LOCK = ".lock"

logger = logging.getLogger("shardinit")


class RunFolder:
    """One rank changes it, after `lock`. Any rank may list it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BinaryIO | None = None

    def step(self, number: int) -> Path:
        """Return where the step `number` lies, if it exists."""
        return self.path / f"step-{number:08}"

    def steps(self) -> list[int]:
        """Return the finished steps, oldest first. They may be damaged."""
        found = (
            int(match[1])
            for path in (self.path.iterdir() if self.path.is_dir() else ())
            if (match := _STEP.fullmatch(path.name)) and _has_files(path)
        )
        return sorted(found)

    def lock(self) -> None:
        """Keep other jobs out until `unlock`, and delete what killed ones have left."""
        if self._lock is not None:
            return
        with writing(self.path), contextlib.ExitStack() as stack:
            self.path.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((self.path / _LOCK).open("ab"))
            try:  # unlike flock's, this lock does not live on in a data loader's forked workers
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:  # any other means no locks, as on Lustre without its option
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise CheckpointError(
                        f"Another job is using {self.path}. Stop all its ranks, which can outlive "
                        "a killed torchrun, or name another folder. To only read its weights, "
                        "pass a step's folder to shardinit.load."
                    ) from None
            for unfinished in self.path.glob(f"{_UNFINISHED}*"):
                shutil.rmtree(unfinished, ignore_errors=True)
                logger.info("Deleted %s, which a killed job left.", unfinished)
            self._lock = file
            stack.pop_all()

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def new_unfinished(self) -> Path:
        """Return a path that no step has, and that the next `lock` would delete."""
        return self.path / f"{_UNFINISHED}{uuid.uuid4().hex}"

    def finish(self, unfinished: Path, number: int) -> None:
        """Make a folder whose files are on the disk the step `number`. It replaces no other."""
        with writing(self.path):
            unfinished.rename(self.step(number))
        sync_folder(self.path)
        sync_folder(self.path.parent)
        logger.info("Finished %s.", self.step(number))

    def delete_before(self, number: int, keep: int) -> None:
        """Delete our steps before `number`, so that `keep` remain with that one."""
        older = [self.step(each) for each in self.steps() if each < number]
        ours = [path for path in older if has_state(path / STATE_FOLDER) and not path.is_symlink()]
        for path in ours[: max(len(ours) - keep + 1, 0)]:
            with writing(self.path):
                doomed = path.rename(self.new_unfinished())
            sync_folder(self.path)
            shutil.rmtree(doomed, ignore_errors=True)
            logger.info("Deleted %s.", path)

    def move_aside_after(self, number: int) -> None:
        """Move the steps after `number` into a new folder."""
        if not (later := [self.step(each) for each in self.steps() if each > number]):
            return
        names = (self.path / f"set-aside-{count}" for count in itertools.count(1))
        with writing(self.path):
            (aside := next(path for path in names if not path.exists())).mkdir()
            for path in reversed(later):
                path.rename(aside / path.name)
        sync_folder(aside)
        sync_folder(self.path)
        logger.warning("Moved the %d steps after step %d to %s.", len(later), number, aside)


def _has_files(path: Path) -> bool:
    try:
        return any(path.iterdir())
    except (FileNotFoundError, NotADirectoryError):  # the job that owns it may just have deleted it
        return False
