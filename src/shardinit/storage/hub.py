"""Fetch files of a repository on the Hugging Face Hub into the hub's cache."""

import contextlib
import fnmatch
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path

from shardinit.errors import CheckpointError

_logger = logging.getLogger("shardinit")

_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# By name, because each release of the hub's library has one of three HTTP clients.
_CUT_ANSWERS = ("ReadTimeout", "ReadError", "RemoteProtocolError")


@dataclass(frozen=True)
class HubFiles:
    """Which files of a repository to fetch.

    Attributes:
        patterns: Patterns of top-level files, best first. Only the first that matches is fetched.
        best: The patterns that none outranks. With no connection, the cache counts only for these.
        listed_by: Returns the names of the other files that a fetched file needs.
    """

    patterns: Sequence[str]
    best: Sequence[str]
    listed_by: Callable[[Path], Iterable[str]]


def is_repository_name(text: str) -> bool:
    """Return whether `text` looks like `owner/name`, and not like a path that starts here."""
    if not _NAME.fullmatch(text):
        return False
    first = Path(text.split("/")[0])
    return not (first.is_symlink() or first.exists())  # the link's disk may not be mounted


def hub_failure(error: BaseException | None) -> str | None:
    """Describe how the hub failed. Return None for a "not found", or if it was never reached."""
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(error, HfHubHTTPError):
        if error.response.status_code == HTTPStatus.NOT_FOUND:  # a mirror gives it no other class
            return None
    elif type(error).__name__ not in _CUT_ANSWERS:
        return None
    return (
        f"{type(error).__name__}: {error}\nCheck the name and your token, or try again. To use "
        "only what is in the hub's cache, set HF_HUB_OFFLINE=1."
    )


def download(name: str, wanted: HubFiles) -> Path:
    """Return the cache's folder with the wanted files. Its lock lets one rank fetch for a node."""
    unknown = f"{name!r} is no file or folder here"
    if find_spec("huggingface_hub") is None:
        raise CheckpointError(f"{unknown}. To load from the hub, run: pip install 'shardinit[hub]'")
    try:
        return _download(name, wanted)
    except CheckpointError:
        raise
    except Exception as error:  # the hub's errors have no common base
        if failure := hub_failure(error) or hub_failure(error.__cause__):
            message = f"{unknown}, and the hub did not give it. {failure}"
        else:
            message = (
                f"{unknown}, its weights are not in the hub's cache, and the hub did not give "
                f"them: {error}\nIf the name is right and this machine is offline, run "
                f"`hf download {name}` on one that is not, and copy the folder. If the cache has "
                "the weights in another format, set HF_HUB_OFFLINE=1."
            )
    raise CheckpointError(message)  # not chained: the hub redirects to signed URLs


def download_beside(name: str, commit: str, file: str) -> None:
    """Add `file` to the folder of an earlier `download`, if the hub is there and has it."""
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, file, revision=commit)
    except Exception as error:  # the hub's errors have no common base
        if failure := hub_failure(error) or hub_failure(error.__cause__):
            raise CheckpointError(f"The hub did not give {file} of {name}. {failure}") from None
        _logger.info("Going on without %s of %s: %s", file, name, type(error).__name__)


def _download(name: str, wanted: HubFiles) -> Path:
    """Choose from the hub's own list of files: `snapshot_download` answers failures from cache."""
    from huggingface_hub import constants, model_info

    try:
        info = model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if not hub_failure(error):
            for pattern in wanted.patterns if constants.HF_HUB_OFFLINE else wanted.best:
                with contextlib.suppress(FileNotFoundError):
                    if any((folder := _fetch(name, pattern, wanted, offline=True)).glob(pattern)):
                        _logger.info("Taking %s from the cache, without the hub's answer", name)
                        return folder
        raise
    files = [file.rfilename for file in info.siblings or ()]
    for pattern in wanted.patterns:
        if found := fnmatch.filter([file for file in files if "/" not in file], pattern):
            folder = _fetch(name, pattern, wanted, offline=False)
            if folder.name != info.sha or not all((folder / file).exists() for file in found):
                raise CheckpointError(
                    f"The hub stopped answering, or {name} changed, while {found[0]} was being "
                    "fetched. Try again."
                )
            return folder
    folders = sorted({file.split("/")[0] for file in files if "/" in file})
    raise CheckpointError(
        f"{name} has no weights under a usual name at its top level. Fetch it with "
        "huggingface_hub.snapshot_download, and pass the path of the file or folder to load"
        + (f", such as {folders[0]!r}." if folders else ".")
    )


def _fetch(name: str, pattern: str, wanted: HubFiles, *, offline: bool) -> Path:
    """Return the folder with the files that match `pattern`, and those that they list."""
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, name, local_files_only=offline)
    folder = Path(str(fetch(allow_patterns=[pattern], ignore_patterns=["*/*"])))
    if files := {file for path in folder.glob(pattern) for file in wanted.listed_by(path)}:
        fetch(revision=folder.name, allow_patterns=sorted(files))
    return folder
