"""Write a deferred model's initial weights as safetensors, one chunk at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from shardinit.errors import ConfigError
from shardinit.materializing import plan_sources
from shardinit.model import persistent_tensors
from shardinit.recipe import lazy_replay
from shardinit.saving.libraries import LIBRARIES, Folder
from shardinit.saving.writer import MAX_FILE_BYTES, write_folder
from shardinit.sources import LazyTensor, in_memory
from shardinit.storage import check_clashes
from shardinit.stream import STREAM_VERSION


@dataclass(frozen=True)
class Written:
    files: list[str]
    tensors: int
    total_bytes: int


def export_weights(
    model: nn.Module,
    folder: Path,
    *,
    seed: int,
    max_file_bytes: int = MAX_FILE_BYTES,
    force: bool = False,
    progress: Callable[[int, int], object] = lambda nbytes, total: None,
) -> Written:
    """Write what `materialize(model, seed=seed)` would put into the model's state dict.

    `progress` is given the bytes just written, and the total. The model stays deferred.
    """
    if not (tied := _tied_tensors(model, seed)):
        name = type(model).__name__
        raise ConfigError(f"{name} has no parameter or persistent buffer to export.")
    contents = next(filter(None, (library.to_saved(model, tied) for library in LIBRARIES)), None)
    contents = contents or Folder([names[0] for names in tied])
    check_clashes(folder, contents.clashes)
    total = sum(tensor.nbytes for tensor in contents.tensors)
    files = write_folder(
        folder,
        contents.tensors,
        texts=contents.texts,
        metadata={"shardinit_stream": str(STREAM_VERSION), "shardinit_seed": str(seed)},
        force=force,
        max_file_bytes=max_file_bytes,
        advance=lambda nbytes: progress(nbytes, total),
    )
    return Written(files, len(contents.tensors), total)


def _tied_tensors(model: nn.Module, seed: int) -> list[list[LazyTensor]]:
    """For each tensor, a copy under each of its names."""
    planned = plan_sources(model, seed=seed).sources
    recipes = {name: source.recipe for target, source in planned for name in target.names}
    tied: dict[int, list[LazyTensor]] = {}
    for name, tensor in persistent_tensors(model).items():
        saved = (
            lazy_replay(name, recipes[name], seed) if name in recipes else in_memory(name, tensor)
        )
        tied.setdefault(id(tensor), []).append(saved)
    return list(tied.values())
