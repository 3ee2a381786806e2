"""`export`: what `save` does for a deferred model, in the files of export format 1."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import nn

from shardinit.formats import FORMAT_KEY, FORMAT_VERSION
from shardinit.model import persistent_tensors
from shardinit.ranks import Ranks
from shardinit.recipe import MAX_SCRATCH_BYTES
from shardinit.saving.deferred import deferred_tensors
from shardinit.saving.file_plans import FilePlan
from shardinit.saving.folders import TiedTensors, folders_for
from shardinit.saving.writer import MAX_FILE_BYTES, write
from shardinit.sources import LazyTensor, in_memory
from shardinit.stream import STREAM_VERSION


def export(
    model: nn.Module,
    path: Path,
    *,
    seed: int,
    max_file_bytes: int = MAX_FILE_BYTES,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
    force: bool = False,
    progress: Callable[[int, int], object] = lambda nbytes, total: None,
) -> FilePlan:
    """Write what `materialize(model, seed=seed)` would put into the model's state dict.

    docs/reference/cli.md specifies the files. `progress` is given the bytes just written, and the
    total. The model stays deferred.
    """
    tied = replayed_state_dict(model, seed, max_scratch_bytes)
    (folder,) = folders_for(model, tied, is_export=True)
    metadata = {
        FORMAT_KEY: FORMAT_VERSION,
        "shardinit_stream": str(STREAM_VERSION),
        "shardinit_seed": str(seed),
    }
    total = sum(tensor.nbytes for tensor in folder.tensors)
    return write(
        [replace(folder, metadata=metadata, is_always_indexed=True)],
        path,
        force=force,
        max_file_bytes=max_file_bytes,
        progress=lambda nbytes: progress(nbytes, total),
    )


def replayed_state_dict(
    model: nn.Module, seed: int | None, max_scratch_bytes: int = MAX_SCRATCH_BYTES
) -> TiedTensors:
    """Return the parameters and persistent buffers of a deferred model, in one process."""
    deferred = deferred_tensors([model], Ranks(), seed, max_scratch_bytes)
    tied: dict[int, list[LazyTensor]] = {}
    for name, tensor in persistent_tensors(model).items():
        lazy = deferred.get(id(tensor)) or in_memory(name, tensor)
        tied.setdefault(id(tensor), []).append(replace(lazy, key=name))
    return list(tied.values())
