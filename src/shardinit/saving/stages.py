"""The folders of a model whose pipeline stages lie on several ranks, or several on one."""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardinit.errors import CheckpointError
from shardinit.exchange import Exchange
from shardinit.messages import listed
from shardinit.ranks import Ranks
from shardinit.recipe import copied_from
from shardinit.saving.folders import (
    Folder,
    TiedTensors,
    folders_for,
    in_dtype,
    kept_in_float32,
    state_dict_folder,
)

UNWRAPPERS: list[Callable[[nn.Module], nn.Module | None]] = []
"""Each returns the model inside one library's wrapper, and None for any other module."""

logger = logging.getLogger("shardinit")


def stages_of(model: object) -> list[nn.Module]:
    """Return a model, or each in a list of stages, without the wrappers of training libraries."""
    stages: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    if odd := [type(stage).__name__ for stage in stages if not isinstance(stage, nn.Module)]:
        raise TypeError(f"model must be a torch.nn.Module or a list of them, not {odd[0]}.")
    if not stages:
        raise ValueError("model is an empty list. Pass the stages that this rank holds.")
    return [_unwrapped(stage) for stage in stages]


def library_folders(
    stages: Sequence[nn.Module], tied: TiedTensors, ranks: Ranks, dtype: torch.dtype | None = None
) -> Sequence[Folder]:
    """Return the folders that the model's library would reopen as this model. Collective.

    Args:
        stages: This rank's part of the model, from `stages_of`.
        tied: The state dict of the whole model, the same on every rank.
        ranks: The ranks that make this call.
        dtype: What floating-point tensors are cast to, unless their class keeps them in float32.

    Raises:
        CheckpointError: On every rank, if there are no such folders.
    """
    tied = cast(stages, tied, ranks, dtype)
    folders: list[Folder] = []

    def make() -> None:
        folders.extend(folders_for(stages[0], tied, dtype=dtype))
        if folders[0].is_adapter:
            others = [folders_for(stage, tied, dtype=dtype) for stage in stages[1:]]
            folders[:] = _joined(itertools.chain(folders, *others))

    if exchange := next((t.source for t, *_ in tied if isinstance(t.source, Exchange)), None):
        exchange.run(make)  # a library may read values to lay out its files
    with ranks.fail_together() as shared:
        if exchange is None:
            make()
        shared.compare(_outline(folders))
        shared.is_set = not folders[0].is_adapter
    if shared.differs and not shared.is_set:
        folders = _with_other_ranks_tensors(folders, tied, ranks)
    if shared.differs and not ranks.all_equal(_outline(folders)):
        raise CheckpointError(
            "The ranks disagree on the tensors of the model's files. Give the model the same "
            "class, config and adapters on every rank, also in each pipeline stage."
        )
    return folders


def library_folders_or_state_dict(
    stages: Sequence[nn.Module], tied: TiedTensors, ranks: Ranks
) -> Sequence[Folder]:
    """Return `library_folders`, or if that refuses, the state dict with no config. Collective."""
    try:
        return library_folders(stages, tied, ranks)
    except CheckpointError as refusal:
        logger.info("Writing the state dict, and not the library's folder. %s", refusal)
        return [state_dict_folder(tied)]


def cast(
    stages: Sequence[nn.Module], tied: TiedTensors, ranks: Ranks, dtype: torch.dtype | None
) -> TiedTensors:
    """Return `tied` in `dtype`, except what a class in any stage keeps in float32. Collective."""
    if dtype is None:
        return tied
    with ranks.fail_together() as shared:
        kept = {name for stage in stages for name in kept_in_float32(stage, tied, dtype)}
        shared.compare(sorted(kept))
    if shared.differs:
        kept = set(ranks.merge(dict.fromkeys(kept)))
    return in_dtype(tied, dtype, kept)


def _unwrapped(model: nn.Module) -> nn.Module:
    for unwrap in UNWRAPPERS:
        if (inner := unwrap(model)) is not None:
            return _unwrapped(inner)
    return model


def _outline(folders: Sequence[Folder]) -> object:
    return [
        (folder.subfolder, folder.stem, [(t.key, t.shape, t.dtype) for t in folder.tensors])
        for folder in folders
    ]


def _joined(folders: Iterable[Folder]) -> list[Folder]:
    """Return one folder for each adapter, with the first tensor of each key."""
    joined: dict[str, Folder] = {}
    for folder in folders:
        if (first := joined.setdefault(folder.subfolder, folder)) is not folder:
            known = {tensor.key for tensor in first.tensors}
            more = [tensor for tensor in folder.tensors if tensor.key not in known]
            joined[folder.subfolder] = replace(first, tensors=[*first.tensors, *more])
    return list(joined.values())


def _with_other_ranks_tensors(
    folders: Sequence[Folder], tied: TiedTensors, ranks: Ranks
) -> list[Folder]:
    """Add what other stages put into the adapters, since a stage knows only its own modules."""
    by_name = {tensor.key: tensor for names in tied for tensor in names}
    mine = {
        (folder.subfolder, tensor.key): source.key if (source := copied_from(tensor)) else None
        for folder in folders
        for tensor in folder.tensors
    }
    origins = {place: name for place, (_, name) in ranks.merge(mine).items()}
    with ranks.fail_together():
        lacking = {place: name for place, name in origins.items() if place not in mine}
        if computed := [key for (_, key), name in lacking.items() if name is None]:
            raise CheckpointError(
                f"The adapter's {listed(computed)} is computed by modules that only some pipeline "
                "stages have. Keep those modules in every stage."
            )
    result = []
    for folder in folders:
        more = [
            replace(by_name[name], key=key)
            for (subfolder, key), name in lacking.items()
            if subfolder == folder.subfolder and name
        ]
        tensors = sorted([*folder.tensors, *more], key=lambda tensor: tensor.key)
        result.append(replace(folder, tensors=tensors))
    return result
