"""`save`: write a model that has values as the folder that its own library opens."""

import contextlib
import math
import os
from collections.abc import Sequence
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
from shardinit.model import named_modules
from shardinit.ranks import Ranks, identify
from shardinit.recording import is_recording
from shardinit.redaction import redacted
from shardinit.saving.libraries import LIBRARIES, Folder
from shardinit.saving.writer import Contents, contents_of, finish_folder, write_weights
from shardinit.sources import LazyTensor
from shardinit.storage import check_clashes, staging_in

_CHUNK_BYTES = 16 * 2**20


@interrupt_safe
def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_file_mb: float = 5000,
    force: bool = False,
    drop_extra_state: bool = False,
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
        drop_extra_state: Whether to leave out, rather than refuse, what `get_extra_state` returns
            if that is no tensor.
        process_group: The ranks that call `save`, and hold the model between them. By default, all.

    Raises:
        CheckpointError: If the folder is in use or cannot be written, the ranks disagree, or
            safetensors cannot hold a tensor or an extra state. Like the others, it is raised on
            every rank.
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
            folders = _folders(model, exchange.tied_tensors(), path)
            contents = contents_of(folders, max_file_bytes)
            if not drop_extra_state:
                _check_extra_state(model, has_base=not folders[0].is_adapter)
        _check_same_files(contents, ranks)
        _write(
            path,
            contents,
            exchange,
            ranks,
            is_first=ranks.global_rank() == min(members),
            force=force,
        )


def _checked(model: object, folder: object, max_file_mb: object) -> tuple[Path, int]:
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


def _folders(
    model: nn.Module, tied: Sequence[Sequence[LazyTensor]], path: Path
) -> Sequence[Folder]:
    if not tied:
        raise CheckpointError(
            f"{type(model).__name__} has no parameter or persistent buffer to save."
        )
    folders = next(filter(None, (library.to_pretrained(model, tied) for library in LIBRARIES)), ())
    check_clashes(path, (name for each in folders for name in each.clashes))
    return folders or [Folder([names[0] for names in tied])]


def _check_extra_state(model: nn.Module, *, has_base: bool) -> None:
    """Without the base model, only the modules that are trained count."""
    if names := [
        name or type(module).__name__
        for name, module in named_modules(model)
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and (has_base or any(each.requires_grad for each in module.parameters(recurse=False)))
        and not isinstance(module.get_extra_state(), torch.Tensor | None)
    ]:
        raise CheckpointError(
            f"The get_extra_state of {listed(names)} returns something other than a tensor, which "
            "safetensors cannot hold. To keep it, return a tensor, or save model.state_dict() with "
            "torch.distributed.checkpoint. To leave it out, pass drop_extra_state=True."
        )


def _check_same_files(contents: Contents, ranks: Ranks) -> None:
    plan = {
        file.name: identify([(tensor.key, tensor.shape, tensor.dtype) for tensor in file.tensors])
        for file in contents.files
    }
    if disputed := ranks.disagreements(plan):
        raise CheckpointError(
            f"The ranks disagree on the tensors of {listed(disputed)}. Give the model the same "
            "class and config on every rank, also in each pipeline stage."
        )


def _write(
    path: Path, contents: Contents, exchange: Exchange, ranks: Ranks, *, is_first: bool, force: bool
) -> None:
    """The first rank looks after the folder. Any rank that sees it may write files."""
    with contextlib.ExitStack() as stack:
        name = ""
        with ranks.fail_together():
            if is_first:
                name = stack.enter_context(staging_in(path, contents.nbytes, force=force)).name
        staging = path / ranks.gather(name)[0][1]
        able = [
            rank for rank, sees in ranks.gather(is_first or os.access(staging, os.W_OK)) if sees
        ]
        count = len(contents.files)
        mine = [  # far apart, so on different nodes
            file
            for number, file in enumerate(contents.files)
            if able[number * len(able) // count] == ranks.global_rank()
        ]
        exchange.run(lambda: write_weights(staging, mine, _CHUNK_BYTES))
        with ranks.fail_together(), stack:
            if is_first:
                finish_folder(staging, contents)
