"""Open what a path, a URL or a hub name stands for. Only headers are read."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint, CheckpointLike
from shardinit.formats.dcp_reader import open_dcp
from shardinit.formats.folders import (
    files_to_open,
    is_dcp_metadata,
    is_file_name,
    is_index,
    rank_metadata,
)
from shardinit.formats.hub import download, is_hub_name
from shardinit.formats.index import open_files, open_index
from shardinit.formats.pickle_reader import Convert, Pickled, with_pickled_extra_state
from shardinit.formats.safetensors_reader import read_safetensors
from shardinit.redaction import redacted
from shardinit.storage import AnyPath, Url, as_path, open_file


def open_checkpoint(checkpoint: CheckpointLike) -> Checkpoint:
    """Open a file, an index, a folder or a hub repository, in any format, unless it is open."""
    if isinstance(checkpoint, Checkpoint):
        return checkpoint
    opened = with_pickled_extra_state(_open_any(checkpoint))
    return dataclasses.replace(opened, name=redacted(checkpoint))


def _open_any(checkpoint: str | os.PathLike[str]) -> Checkpoint:
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a path or a hub name, not {type(checkpoint).__name__}")
    if checkpoint == "":
        raise CheckpointError("checkpoint is an empty string. Pass None to load nothing.")
    is_hub = isinstance(checkpoint, str) and is_hub_name(checkpoint)
    path = download(str(checkpoint)) if is_hub else as_path(checkpoint)
    with _opening(path):
        paths = files_to_open(path) if _is_folder(path) else [path]
        if is_dcp_metadata(paths[0].name):
            if paths == [path] and rank_metadata([path.name]):  # one rank's file stands for all
                names = rank_metadata([beside.name for beside in path.parent.iterdir()])
                paths = [path.parent / name for name in names] or paths
            return open_dcp(paths)
        return open_index(paths[0]) if is_index(paths[0].name) else open_files(paths)


def open_safetensors(path: str | os.PathLike[str]) -> Checkpoint:
    """The tensors and the metadata of one safetensors file, whatever its name."""
    with _opening(where := as_path(path)):
        return read_safetensors(open_file(where))


def open_pickle(path: str | os.PathLike[str], convert: Convert | None = None) -> Any:
    """What `torch.load(path, weights_only=True)` gives, with each tensor a `LazyTensor`.

    With `convert`, `convert(saved, like)` stands there, where `like` is the tensor on the meta
    device. Tensors that are the same view of one storage share one call and its result.
    """
    with _opening(where := as_path(path)):
        pickled = Pickled(open_file(where))
    return pickled.converted(convert or (lambda saved, like: saved), pickled.content)


def _is_folder(path: AnyPath) -> bool:
    if isinstance(path, Url) and path.is_web:  # there, asking means downloading
        return not is_file_name(path.name)
    return path.is_dir()


@contextlib.contextmanager
def _opening(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise CheckpointError(f"The checkpoint {error.filename or path} does not exist.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read the checkpoint {path}: {error}.") from error
