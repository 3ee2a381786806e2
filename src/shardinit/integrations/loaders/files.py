"""`safetensors.torch.load_file` and `torch.load`, which most other loaders end in."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import Tensor

from shardinit._torch import no_modes
from shardinit.adapters import Adapter
from shardinit.checkpoint import open_saved
from shardinit.integrations.loaders.gates import gate, once_imported
from shardinit.recording import saved_tensor

SMALL_FILE_BYTES = 2**20  # read at once: the code may go on to cache or rewrite it


class FilesAdapter(Adapter):
    def while_recording(self) -> AbstractContextManager[object]:
        return once_imported("safetensors.torch", lambda module: gate(module.load_file, _load_file))


def deferred_state_dict(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The tensors of one file of weights, as recorded tensors. Only its header is read."""
    with no_modes():
        opened = open_saved(Path(path))
    return {key: saved_tensor(saved) for key, saved in opened.tensors.items()}


def _load_file(
    original: Callable[..., Any], filename: Any, device: Any = "cpu", **options: Any
) -> Any:
    if os.path.getsize(filename) <= SMALL_FILE_BYTES:
        return original(filename, **options)
    return deferred_state_dict(filename)
