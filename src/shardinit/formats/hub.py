"""Fetch a repository's weights from the Hugging Face Hub."""

import contextlib
import fnmatch
import re
from functools import partial
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path

from shardinit.errors import CheckpointError
from shardinit.formats.folders import PICKLE_INDEX_NAME, PICKLE_NAME, is_file_name
from shardinit.formats.index import weight_map
from shardinit.formats.safetensors_reader import INDEX_NAME, SINGLE_NAME

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
# In order of preference, so that a repository with weights in several formats gives only one.
_WEIGHTS = (
    SINGLE_NAME,
    INDEX_NAME,
    "*.safetensors.index.json",
    "*.safetensors",
    PICKLE_NAME,
    PICKLE_INDEX_NAME,
    "*pytorch_model.bin",
    "adapter_model.bin",
)


def is_hub_name(text: str) -> bool:
    """Whether `text` looks like `owner/name`, and not like a file or a path that starts here."""
    if not _HUB_NAME.fullmatch(text) or is_file_name(text):
        return False
    first = Path(text.split("/")[0])
    return not (first.is_symlink() or first.exists())  # the link's disk may not be mounted


def hub_failure(error: BaseException | None) -> str | None:
    """What to say if the hub was reached, and failed. With no connection, a machine is offline."""
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(error, HfHubHTTPError):
        if error.response.status_code == HTTPStatus.NOT_FOUND:  # a mirror gives it no other class
            return None
    elif type(error).__name__ != "ReadTimeout":  # its three HTTP clients share only this name
        return None
    return (
        f"{type(error).__name__}: {error}\nCheck the name and your token, or try again. To use "
        "only what is in the hub's cache, set HF_HUB_OFFLINE=1."
    )


def download(name: str) -> Path:
    """Fetch the weights into the hub's cache, whose lock lets one rank download for a node."""
    unknown = f"{name!r} is no file or folder here"
    if find_spec("huggingface_hub") is None:
        raise CheckpointError(f"{unknown}. To load from the hub, run: pip install 'shardinit[hub]'")
    try:
        return _download(name)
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


def _download(name: str) -> Path:
    """The hub's own list chooses the format: `snapshot_download` hides a failure with the cache."""
    from huggingface_hub import constants, model_info

    try:
        info = model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if not hub_failure(error):
            # Unless the user chose the cache, it counts only for what no other format outranks.
            for pattern in _WEIGHTS if constants.HF_HUB_OFFLINE else (SINGLE_NAME, INDEX_NAME):
                with contextlib.suppress(FileNotFoundError):
                    if any((folder := _fetch(name, pattern, offline=True)).glob(pattern)):
                        return folder
        raise
    files = [file.rfilename for file in info.siblings or ()]
    for pattern in _WEIGHTS:
        if wanted := fnmatch.filter([file for file in files if "/" not in file], pattern):
            folder = _fetch(name, pattern, offline=False)
            if folder.name != info.sha or not all((folder / file).exists() for file in wanted):
                raise CheckpointError(
                    f"The hub stopped answering, or {name} changed, while {wanted[0]} was being "
                    "fetched. Try again."
                )
            return folder
    folders = sorted({file.split("/")[0] for file in files if "/" in file})
    raise CheckpointError(
        f"{name} has no weights under a usual name at its top level. Fetch it with "
        "huggingface_hub.snapshot_download, and pass the path of the file or folder to load"
        + (f", such as {folders[0]!r}." if folders else ".")
    )


def _fetch(name: str, pattern: str, *, offline: bool) -> Path:
    """The folder with the files that match `pattern` and, for an index, those that it lists."""
    from huggingface_hub import snapshot_download

    fetch = partial(snapshot_download, name, local_files_only=offline)
    folder = Path(str(fetch(allow_patterns=[pattern], ignore_patterns=["*/*"])))
    indexes = folder.glob(pattern) if pattern.endswith(".json") else ()
    if files := {file for index in indexes for file in weight_map(index).values()}:
        fetch(revision=folder.name, allow_patterns=sorted(files))
    return folder
