"""`save`: write a model, with values or deferred, as the folder that its own library opens."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.distributed import ProcessGroup

from shardinit._torch import interrupt_safe
from shardinit.errors import CheckpointError, RecordingError
from shardinit.exchange import Exchange, catalog_of
from shardinit.messages import listed
from shardinit.model import describe_shards
from shardinit.recipe import MAX_SCRATCH_BYTES
from shardinit.recording import is_recording
from shardinit.redaction import redacted
from shardinit.saving.callers import check_same_arguments, members_of, saving_ranks
from shardinit.saving.deferred import deferred_tensors
from shardinit.saving.folders import state_dict_folder, without_lost_state
from shardinit.saving.rescue import check_storable, rescue
from shardinit.saving.stages import cast, library_folders, stages_of
from shardinit.saving.writer import write
from shardinit.storage import check_clashes, check_destination, refresh, writing

# A library would build the model that these describe, and leave random what a state dict lacks.
_CONFIGS = ("config.json", "adapter_config.json")


@interrupt_safe
def save(
    model: nn.Module | Sequence[nn.Module],
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    as_state_dict: bool = False,
    seed: int | None = None,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
    max_file_mb: float = 5000,
    force: bool = False,
    verify: bool = True,
    process_group: ProcessGroup | None = None,
) -> None:
    """Write a model, sharded or not, as the folder that its own library opens.

    Call it on every rank. A model of transformers or diffusers gets the files of its
    `save_pretrained`, a peft model its adapters alone, and any other plain safetensors. No rank
    holds the model, or even a whole tensor. The folder changes only once all is on the disk.

    Deferred tensors are computed as they are written, with the bits that `materialize` would give
    them. The model stays deferred.

    It first checks that the folder will reopen as this model. Before it refuses the model or the
    folder, it writes the state dict for `load`. The error names that place, and the fix.

    Args:
        model: The model. In a pipeline, this rank's stage, or a list of its stages.
        folder: Where to write. It is made if it does not exist.
        dtype: What floating-point tensors are written as, except those that their class keeps in
            float32. The config states it. The model stays as it is.
        as_state_dict: Write the whole state dict with no config, as for a model of no library.
        seed: Required if a deferred tensor is random. The same on every rank.
        max_scratch_bytes: The memory limit for deferred steps that need whole tensors, such as SVD.
        max_file_mb: The most that the tensors of one file take, in million bytes, unless there is
            only one. Each file has one writer, so smaller files put more ranks to work.
        force: Whether a folder that is not empty may be written to. The model in it and its
            configs are replaced, with their permissions kept. Its other files stay.
        verify: Whether the saved weights that a deferred model reads must match their checksums.
        process_group: The ranks that call `save`, and hold the model between them. By default, all.

    Raises:
        CheckpointError: If the folder is in use, cannot be written or would not reopen as this
            model, the ranks disagree, or safetensors cannot hold a tensor. Also, after the weights
            are saved, if a module's extra state cannot be pickled. Like the others, it is raised
            on every rank.
        UninitializedError: If some elements of a deferred tensor would never be written.
        RecordingError: If this is called inside `defer`, or `materialize` would raise it.
        TypeError: If an argument has the wrong type.
        ValueError: If `seed` is needed and missing, `max_file_mb` is not positive, `dtype` is no
            floating-point dtype of 16 bits or more, or `process_group` lacks a rank that holds part
            of the model.

    Examples:
        >>> import os
        >>> shardinit.save(nn.Linear(8, 2), "trained")
        >>> os.listdir("trained")
        ['model.safetensors']
    """
    if is_recording():
        raise RecordingError("save cannot run inside defer. Call it on defer's result.")
    ranks = saving_ranks(process_group)
    with ranks.fail_together():
        stages = stages_of(model)
        for stage in stages:
            describe_shards(stage)
        path, max_file_bytes = _checked(folder, max_file_mb, dtype)
    arguments = {"max_file_mb": max_file_mb, "dtype": dtype, "as_state_dict": as_state_dict}
    check_same_arguments({"folder": str(path), **arguments}, ranks)
    with torch.inference_mode(False), torch.no_grad():
        deferred = deferred_tensors(stages, ranks, seed, max_scratch_bytes, verify=verify)
        catalog = catalog_of(
            stages, ranks, frozenset(members_of(ranks)), compare_replicas=False, deferred=deferred
        )
        exchange = Exchange(catalog, ranks)
        if not (tied := exchange.tied_tensors()):
            name = type(stages[0]).__name__
            raise CheckpointError(f"{name} has no parameter or persistent buffer to write.")
        try:
            catalog.check_replicas(ranks)
            folders = (
                [replace(state_dict_folder(cast(stages, tied, ranks, dtype)), clashes=_CONFIGS)]
                if as_state_dict
                else library_folders(stages, tied, ranks, dtype)
            )
            check_storable(folders, catalog)
            is_first = ranks.gather(None)[0][0] == ranks.global_rank()
            with ranks.fail_together(), writing(path):
                if is_first:
                    refresh(path)
                    check_clashes(path, (clash for each in folders for clash in each.clashes))
                    check_destination(path, force=force)
        except CheckpointError as refusal:
            if all(each.stamp is not None for each in catalog.listings.values()):
                raise  # all is deferred, so nothing is lost
            news = rescue(exchange, path, max_file_bytes, ranks, force=force)
            raise CheckpointError(f"{refusal}\n{news}") from refusal.__cause__
    kept, lost = without_lost_state(folders)
    write(
        kept,
        path,
        force=force,
        verify=verify,
        max_file_bytes=max_file_bytes,
        ranks=ranks,
        exchange=exchange,
    )
    if lost:  # only now, so that it does not cost the weights
        raise CheckpointError(
            f"The weights are saved in {path}, but without {listed(lost)}: torch.save cannot "
            "pickle that, or it holds sharded tensors. Make get_extra_state return one tensor, or "
            "plain tensors, numbers and strings in dicts and lists, and save again with force=True."
        )


def checked_folder(folder: object) -> Path:
    """Return the user's `folder` as a path, or raise if it could not be written to."""
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a path, not {type(folder).__name__}.")
    if folder == "" or "://" in os.fspath(folder):
        raise ValueError(
            f"folder must be a path in a mounted file system, not {redacted(folder)!r}."
        )
    return Path(folder).expanduser()


def _checked(folder: object, max_file_mb: object, dtype: object) -> tuple[Path, int]:
    """Check the arguments, and return the folder and the most bytes of a file."""
    if not isinstance(dtype, torch.dtype | None):
        raise TypeError(f"dtype must be a torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    if dtype is not None and not (dtype.is_floating_point and dtype.itemsize > 1):
        raise ValueError(
            f"dtype must be float16, bfloat16, float32 or float64, not {dtype}: save only casts. "
            "Quantise the saved folder with its library."
        )
    path = checked_folder(folder)
    if isinstance(max_file_mb, bool) or not isinstance(max_file_mb, int | float):
        raise TypeError(f"max_file_mb must be a number, such as 5000, not {max_file_mb!r}.")
    if not 0 < max_file_mb < math.inf:
        raise ValueError(f"max_file_mb must be positive and finite, not {max_file_mb}.")
    return path, round(max_file_mb * 10**6)
