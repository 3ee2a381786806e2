"""Find the files that a path or a hub name stands for, and open them."""

import os
import re
from pathlib import Path

from shardinit.checkpoint import safetensors_reader
from shardinit.checkpoint.safetensors_reader import INDEX_NAME, SINGLE_NAME, weight_map
from shardinit.checkpoint.saved import Checkpoint
from shardinit.errors import CheckpointError
from shardinit.messages import listed

_DCP_METADATA = ".metadata"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NO_PICKLES = "Pickled weights can run code, so they are never loaded. Convert them to safetensors."
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)\.safetensors")


def open_saved(checkpoint: str | os.PathLike[str]) -> Checkpoint:
    """Open a safetensors file or index, a folder of either format, or a hub repository."""
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a path or a hub name, not {type(checkpoint).__name__}")
    if checkpoint == "":
        raise CheckpointError("checkpoint is an empty string. Pass None to load nothing.")
    path = Path(checkpoint).expanduser()
    try:
        if isinstance(checkpoint, str) and is_hub_name(checkpoint):
            path = _download(checkpoint)
        if not path.exists():
            raise CheckpointError(f"The checkpoint {path} does not exist.")
        return _open_folder(path) if path.is_dir() else _open_file(path)
    except OSError as error:
        raise CheckpointError(f"Cannot read the checkpoint {path}: {error}.") from error


def is_hub_name(text: str) -> bool:
    """Whether `text` looks like `owner/name`, and not like a file or a path that starts here."""
    is_file_name = text.endswith((".safetensors", ".json", *_PICKLES))
    return bool(_HUB_NAME.fullmatch(text)) and not (
        is_file_name or Path(text.split("/")[0]).exists()
    )


def _open_file(path: Path) -> Checkpoint:
    if path.suffix in _PICKLES or path.name.endswith(".bin.index.json"):
        raise CheckpointError(f"{path} is not a safetensors file. {_NO_PICKLES}")
    if path.name == _DCP_METADATA:
        from shardinit.checkpoint.dcp_reader import open_dcp  # slow to import

        return open_dcp(path)
    if path.suffix == ".json":
        return safetensors_reader.open_index(path)
    return safetensors_reader.open_files([path])


def _open_folder(folder: Path) -> Checkpoint:
    index, single = folder / INDEX_NAME, folder / SINGLE_NAME
    # from_pretrained prefers the single file too: saving it leaves an older index behind.
    if index.exists() and (not single.exists() or SINGLE_NAME in weight_map(index).values()):
        return _open_file(index)
    for path in (single, folder / _DCP_METADATA):
        if path.exists():
            return _open_file(path)
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in paths if path.name.endswith(".safetensors.index.json")]
    if len(indexes) > 1:
        names = listed(path.name for path in indexes)
        raise CheckpointError(f"{folder} has several indexes: {names}. Pass the one to load.")
    if indexes:
        return _open_file(indexes[0])
    if files := [path for path in paths if path.suffix == ".safetensors"]:
        _check_numbering(files)
        return safetensors_reader.open_files(files)
    raise CheckpointError(f"{folder} holds no checkpoint. {_advice(paths)}")


def _check_numbering(files: list[Path]) -> None:
    numbered = [match for path in files if (match := _NUMBERED.fullmatch(path.name))]
    for stem, total in dict.fromkeys((match[1], match[3]) for match in numbered):
        count = sum((match[1], match[3]) == (stem, total) for match in numbered)
        if count < int(total):
            raise CheckpointError(
                f"{files[0].parent} has {count} of the {int(total)} files "
                f"{stem}-*-of-{total}.safetensors. Copy or download the missing ones."
            )


def _advice(paths: list[Path]) -> str:
    if any(path.suffix == ".distcp" for path in paths):
        return f"Its hidden file {_DCP_METADATA} is missing: the save or the copy is not complete."
    if any(path.suffix in _PICKLES for path in paths):
        return _NO_PICKLES
    if folders := [path.name for path in paths if path.is_dir()]:
        return f"Did you mean one of its folders: {listed(folders)}?"
    return f"It needs *.safetensors files, or the {_DCP_METADATA} of torch.distributed.checkpoint."


def _download(name: str) -> Path:
    """Fetch the weights into the hub's cache, whose lock lets one rank download for a node."""
    unknown = f"{name!r} is no file or folder here"
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise CheckpointError(
            f"{unknown}. To load from the hub, run: pip install 'shardinit[hub]'"
        ) from error
    try:
        folder = Path(snapshot_download(name, allow_patterns=[INDEX_NAME, SINGLE_NAME]))
        if not (folder / SINGLE_NAME).exists():
            index = folder / INDEX_NAME
            files = set(weight_map(index).values()) if index.exists() else {"*.safetensors"}
            snapshot_download(
                name, revision=folder.name, allow_patterns=sorted(files), ignore_patterns=["*/*"]
            )
    except Exception as error:  # the hub's errors have no common base
        raise CheckpointError(f"{unknown}, and the hub did not give it: {error}") from error
    if not any(folder.glob("*.safetensors")):
        raise CheckpointError(f"{name} has no safetensors weights on the hub. {_NO_PICKLES}")
    return folder
