"""Fetch a repository's weights from the Hugging Face Hub."""

import re
from pathlib import Path

from shardinit.checkpoint.folders import PICKLE_INDEX_NAME, PICKLE_NAME, is_file_name
from shardinit.checkpoint.index import weight_map
from shardinit.checkpoint.safetensors_reader import INDEX_NAME, SINGLE_NAME
from shardinit.errors import CheckpointError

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
    return bool(_HUB_NAME.fullmatch(text)) and not (
        is_file_name(text) or Path(text.split("/")[0]).exists()
    )


def download(name: str) -> Path:
    """Fetch the weights into the hub's cache, whose lock lets one rank download for a node."""
    unknown = f"{name!r} is no file or folder here"
    try:
        from huggingface_hub import list_repo_files, snapshot_download
    except ImportError as error:
        raise CheckpointError(
            f"{unknown}. To load from the hub, run: pip install 'shardinit[hub]'"
        ) from error
    try:
        revision = None
        for pattern in _WEIGHTS:
            folder = Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=[pattern], ignore_patterns=["*/*"]
                )
            )
            revision = folder.name
            if found := sorted(folder.glob(pattern)):
                if pattern.endswith(".json"):
                    files = {file for index in found for file in weight_map(index).values()}
                    snapshot_download(name, revision=revision, allow_patterns=sorted(files))
                return folder
        files = set(list_repo_files(name))  # without the hub, the above saw only the cache
    except CheckpointError:
        raise
    except Exception as error:  # the hub's errors have no common base
        raise CheckpointError(
            f"{unknown}, its weights are not in the hub's cache, and the hub did not give them: "
            f"{error}\nIf the name is right and this machine is offline, run `hf download {name}` "
            "on one that is not, and copy the folder."
        ) from error
    folders = sorted({file.split("/")[0] for file in files if "/" in file})
    raise CheckpointError(
        f"{name} has no weights under a usual name at its top level. Fetch it with "
        "huggingface_hub.snapshot_download, and pass the path of the file or folder to load"
        + (f", such as {folders[0]!r}." if folders else ".")
    )
