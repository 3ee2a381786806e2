"""`safetensors.torch.load_file` and `torch.load`, which most other loaders end in."""

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardinit._torch import LOAD, no_modes
from shardinit.errors import CheckpointError
from shardinit.formats import SAVE_ID_KEY, open_all_safetensors, open_pickle, open_safetensors
from shardinit.integrations.loaders import hub, internals
from shardinit.integrations.loaders.gates import Gates
from shardinit.recording import current_recording, tensor_of, view_of
from shardinit.sources import LazyTensor

SMALL_FILE_BYTES = 2**20  # read at once: the code may go on to cache or rewrite it

Loader = Callable[..., Any]


def deferred_contents(path: str | os.PathLike[str]) -> Any:
    """Return what a safetensors or pickled file holds, as recorded tensors. It reads no values."""
    path = Path(path)
    if path.suffix == ".safetensors":
        return _safetensors(path)
    with no_modes():
        return open_pickle(path, _as_pickled)


def deferred_state_dict(paths: Sequence[str | os.PathLike[str]]) -> dict[str, Tensor]:
    """Return the `deferred_contents` of all files of one model, in one dict."""
    if all(Path(path).suffix == ".safetensors" for path in paths):
        return _safetensors(*paths)
    return {key: tensor for path in paths for key, tensor in deferred_contents(path).items()}


def _safetensors(*paths: str | os.PathLike[str]) -> dict[str, Tensor]:
    with no_modes():
        opened = open_all_safetensors(paths)
    return {key: tensor_of(saved) for key, saved in opened.tensors.items()}


def _as_pickled(saved: LazyTensor, like: Tensor) -> Tensor:
    """Return a recorded tensor with the type and the strides that it was saved with."""
    tensor = tensor_of(saved)
    if not like.is_contiguous():
        values, tensor = view_of(tensor), torch.empty_like(like, requires_grad=False)
        current_recording().assign(tensor, values)
    if isinstance(like, nn.Parameter):
        return nn.Parameter(tensor, like.requires_grad)
    return tensor.requires_grad_(like.requires_grad)


def _load_file(original: Loader, /, filename: Any, device: Any = "cpu", **options: Any) -> Any:
    if _is_large(filename) or _has_checksums(filename):
        return _safetensors(Path(filename))
    return original(filename, **options)


def _has_checksums(file: Any) -> bool:
    """Return whether we wrote `file`. Then even a small one waits to be verified."""
    try:
        with no_modes():
            return SAVE_ID_KEY in open_safetensors(Path(file)).metadata
    except CheckpointError:  # the library has its own errors
        return False


def _storage_address(original: Loader, /, tensor: Tensor) -> int:
    """Return a recorded tensor's address, by which `load_model` finds ties. On meta it is 0."""
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize


def _torch_load(
    original: Loader, /, f: Any, map_location: Any = None, pickle_module: Any = None, **options: Any
) -> Any:
    if pickle_module is not None or not _is_large(f):
        return original(f, "cpu", pickle_module, **options)
    try:
        return deferred_contents(f)
    except CheckpointError as error:  # torch has its own errors, and may be told to run code
        contents = original(f, "cpu", **options)
        warnings.warn(f"torch.load has read all of {f} on this rank. {error}", stacklevel=2)
        return contents


def _is_large(file: object) -> bool:
    is_path = isinstance(file, str | os.PathLike)
    return is_path and os.path.isfile(file) and os.path.getsize(file) > SMALL_FILE_BYTES  # type: ignore[arg-type]


GATES = Gates(
    {
        LOAD: _torch_load,
        internals.LOAD_FILE: _load_file,
        internals.STORAGE_ADDRESS: _storage_address,
        internals.DOWNLOAD: hub.download,
        internals.SNAPSHOT: hub.snapshot,
        internals.MODEL_INFO: hub.model_info,
        internals.LIST_TREE: hub.list_tree,
    }
)
