"""`save`: write a model that has values as the folder that its own library opens."""

import math
import os
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from shardinit._torch import interrupt_safe
from shardinit.errors import CheckpointError, RecordingError
from shardinit.exchange import Exchange, catalog_of
from shardinit.layout import ranks_of
from shardinit.messages import listed
from shardinit.model import PICKLED_SUFFIX, is_extra_state
from shardinit.ranks import Ranks
from shardinit.recording import is_recording
from shardinit.redaction import redacted
from shardinit.saving.folders import folders_for
from shardinit.saving.writer import write
from shardinit.sources import LazyTensor


@interrupt_safe
def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_file_mb: float = 5000,
    force: bool = False,
    process_group: ProcessGroup | None = None,
) -> None:
    """Write a model, sharded or not, as the folder that its own library opens.

    Call it on every rank. A model of transformers or diffusers gets the files of its
    `save_pretrained`, a peft model its adapters alone, and any other plain safetensors. No rank
    holds the model, or even a whole tensor. The folder changes only once all is on the disk.

    Args:
        model: A model that has values. Each pipeline stage passes its own part.
        folder: Where to write. It is made if it does not exist.
        max_file_mb: The most that the tensors of one file take, in million bytes, unless there is
            only one. Each file has one writer, so smaller files put more ranks to work.
        force: Whether a folder that is not empty may be written to. The model in it and its
            configs are replaced, with their permissions kept. Its other files stay.
        process_group: The ranks that call `save`, and hold the model between them. By default, all.

    Raises:
        CheckpointError: If the folder is in use or cannot be written, the ranks disagree, or
            safetensors cannot hold a tensor. Also, after the weights are saved, if a module's extra
            state cannot be pickled. Like the others, it is raised on every rank.
        UninitializedError: If the model is still deferred.
        RecordingError: If this is called inside `defer`.
        TypeError: If an argument has the wrong type.
        ValueError: If `max_file_mb` is not positive, or `process_group` lacks a rank that holds
            part of the model.

    Example:
        >>> import os
        >>> shardinit.save(nn.Linear(8, 2), "trained")
        >>> os.listdir("trained")
        ['model.safetensors']
    """
    if is_recording():
        raise RecordingError("save cannot run inside defer. Call it after materialize.")
    group = dist.group.WORLD if process_group is None and dist.is_initialized() else process_group
    ranks = ranks_of([], [group])
    members = dist.get_process_group_ranks(group) if group else [ranks.global_rank()]
    with ranks.fail_together():
        path, max_file_bytes = _checked(model, folder, max_file_mb)
    _check_same_arguments({"folder": str(path), "max_file_mb": max_file_mb}, ranks)
    with torch.inference_mode(False), torch.no_grad():
        exchange = Exchange(catalog_of(model, ranks, frozenset(members)), ranks)
        with ranks.fail_together():
            folders = folders_for(model, exchange.tied_tensors())
    lost = [tensor.key for each in folders for tensor in each.tensors if _is_lost(tensor)]
    kept = [replace(each, tensors=list(filterfalse(_is_lost, each.tensors))) for each in folders]
    write(kept, path, force=force, max_file_bytes=max_file_bytes, ranks=ranks, exchange=exchange)
    if lost:  # only now, so that it does not cost the weights
        raise CheckpointError(
            f"The weights are saved in {path}, but without "
            f"{listed(key.removesuffix(PICKLED_SUFFIX) for key in lost)}: torch.save cannot pickle "
            "that, or it holds sharded tensors. Make get_extra_state return one tensor, or plain "
            "tensors, numbers and strings in dicts and lists, and save again with force=True."
        )


def _checked(model: object, folder: object, max_file_mb: object) -> tuple[Path, int]:
    """Check the arguments, and return the folder and the most bytes of a file."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {type(folder).__name__}.")
    if folder == "" or "://" in os.fspath(folder):
        raise ValueError(
            f"folder must be a path in a mounted file system, not {redacted(folder)!r}."
        )
    if isinstance(max_file_mb, bool) or not isinstance(max_file_mb, int | float):
        raise TypeError(f"max_file_mb must be a number, such as 5000, not {max_file_mb!r}.")
    if not 0 < max_file_mb < math.inf:
        raise ValueError(f"max_file_mb must be positive and finite, not {max_file_mb}.")
    return Path(folder).expanduser(), round(max_file_mb * 10**6)


def _check_same_arguments(arguments: dict[str, object], ranks: Ranks) -> None:
    for name, values in ranks.disagreements(arguments).items():
        shown = listed(f"rank {rank} has {value}" for value, rank in values.items())
        raise CheckpointError(
            f"The ranks disagree on {name}: {shown}. Pass the same on every rank. If some ranks "
            "save a model of their own, pass them as process_group."
        )


def _is_lost(tensor: LazyTensor) -> bool:
    """Return whether this stands for extra state that the catalog could not pickle."""
    return tensor.key.endswith(PICKLED_SUFFIX) and is_extra_state(tensor.key) and not tensor.nbytes
