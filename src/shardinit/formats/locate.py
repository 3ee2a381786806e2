"""Open what a path, a URL or a hub name stands for. Only headers are read."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint, CheckpointLike
from shardinit.formats.dcp_reader import open_dcp
from shardinit.formats.folders import (
    HUB_WEIGHTS,
    files_to_open,
    is_dcp_metadata,
    is_file_name,
    is_index,
    rank_metadata,
)
from shardinit.formats.index import open_files, open_index
from shardinit.formats.pickle_reader import Convert, Pickled, with_pickled_extra_state
from shardinit.formats.safetensors_reader import read_safetensors
from shardinit.formats.save_ids import checked, marked_if_mixed
from shardinit.formats.small_files import read_config
from shardinit.formats.torch_checkpointing import is_torch_checkpointing, open_torch_checkpointing
from shardinit.messages import listed
from shardinit.redaction import redacted
from shardinit.storage import (
    AnyPath,
    Url,
    as_path,
    download,
    is_repository_name,
    is_url,
    open_file,
    refresh,
)

_logger = logging.getLogger("shardinit")


def is_hub_name(text: str) -> bool:
    """Return whether `text` stands for a repository on the hub, and not for a file or folder."""
    return not is_file_name(text) and is_repository_name(text)


def open_checkpoint(checkpoint: CheckpointLike, *, verify: bool = True) -> Checkpoint:
    """Open a file, an index, a folder or a hub repository, in any format, unless it is open.

    Without `verify`, files of two saves open together, and no read of the tensors is verified.
    """
    if isinstance(checkpoint, Checkpoint):
        return checked(checkpoint, verify=verify)
    opened = with_pickled_extra_state(checked(_open_any(checkpoint), verify=verify))
    return dataclasses.replace(opened, name=redacted(checkpoint))


def _open_any(checkpoint: str | os.PathLike[str]) -> Checkpoint:
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"checkpoint must be a path or a hub name, not {type(checkpoint).__name__}")
    if checkpoint == "":
        raise CheckpointError("checkpoint is an empty string. Pass None to load nothing.")
    if not is_url(os.fspath(checkpoint)):
        refresh(Path(checkpoint).expanduser())  # another machine may just have written it
    is_hub = isinstance(checkpoint, str) and is_hub_name(checkpoint)
    path = download(str(checkpoint), HUB_WEIGHTS) if is_hub else as_path(checkpoint)
    with _opening(path):
        paths = files_to_open(path) if _is_folder(path) else [path]
        if is_dcp_metadata(paths[0].name):
            if paths == [path] and rank_metadata([path.name]):  # one rank's file stands for all
                names = rank_metadata([beside.name for beside in path.parent.iterdir()])
                paths = [path.parent / name for name in names] or paths
            opened = open_dcp(paths)
        elif is_torch_checkpointing(paths[0]):
            opened = open_torch_checkpointing(paths[0])
        else:
            opened = open_index(paths[0]) if is_index(paths[0].name) else open_files(paths)
    _log_opened(paths, opened)
    if paths == [path]:
        return opened
    repository = str(checkpoint) if is_hub else None
    return dataclasses.replace(
        opened, read_config=partial(read_config, paths[0].parent, repository)
    )


def open_safetensors(path: str | os.PathLike[str]) -> Checkpoint:
    """Open one safetensors file, whatever its name."""
    with _opening(where := as_path(path)):
        opened = read_safetensors(open_file(where))
    _log_opened([where], opened)
    return opened


def open_all_safetensors(paths: Sequence[str | os.PathLike[str]]) -> Checkpoint:
    """Open the files of one model. If they are of two saves, verifying their tensors raises."""
    files = {os.fspath(path): open_safetensors(path) for path in paths}
    tensors = {key: tensor for file in files.values() for key, tensor in file.tensors.items()}
    metadata = {name: file.metadata for name, file in files.items()}
    return marked_if_mixed(Checkpoint(tensors, is_state_dict=False), metadata)


def open_pickle(path: str | os.PathLike[str], convert: Convert | None = None) -> Any:
    """Return what `torch.load(path, weights_only=True)` gives, with each tensor a `LazyTensor`.

    With `convert`, each tensor is `convert(lazy, like)`, where `like` is the tensor on the meta
    device. Tensors that are the same view of one storage share one call and its result.
    """
    with _opening(where := as_path(path)):
        pickled = Pickled(open_file(where))
    _logger.info("Opened %s", redacted(where))
    return pickled.converted(convert or (lambda lazy, like: lazy), pickled.content)


def _log_opened(paths: Sequence[AnyPath], opened: Checkpoint) -> None:
    if _logger.isEnabledFor(logging.INFO):
        names = listed(map(redacted, paths), limit=3)
        nbytes = sum(tensor.nbytes for tensor in opened.tensors.values())
        _logger.info("Opened %s: %d tensors, %d bytes", names, len(opened.tensors), nbytes)


def _is_folder(path: AnyPath) -> bool:
    if isinstance(path, Url) and path.is_web:  # there, asking means downloading
        return not is_file_name(path.name)
    return path.is_dir()


@contextlib.contextmanager
def _opening(path: AnyPath) -> Iterator[None]:
    """Turn the errors of the file system into `CheckpointError`."""
    try:
        yield
    except FileNotFoundError as error:
        raise CheckpointError(f"The checkpoint {error.filename or path} does not exist.") from error
    except OSError as error:
        raise CheckpointError(f"Cannot read the checkpoint {path}: {error}.") from error
