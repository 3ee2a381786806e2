"""`load`: saved values become the recipes of deferred tensors, and overwrite live ones."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardinit._torch import interrupt_safe, is_wrapper, no_modes, sole_inner
from shardinit.deferred import defer
from shardinit.errors import CheckpointError
from shardinit.formats import CheckpointLike, KeyMap
from shardinit.layout import ranks_of
from shardinit.materializing.live import live_tensors, reshard
from shardinit.materializing.load_plan import record_load
from shardinit.materializing.materializing import fill_model, materialize
from shardinit.materializing.plan import Plan
from shardinit.materializing.targets import ChosenRecipe, check_not_emptied
from shardinit.materializing.wrappers import unwrap
from shardinit.model import ModelTensor, slots, ties
from shardinit.ranks import Ranks
from shardinit.recipe import MAX_SCRATCH_BYTES, Recipe, check_scratch, check_written
from shardinit.recording import current_recording, is_recording

M = TypeVar("M", bound=nn.Module)


@interrupt_safe
def load(
    model: M,
    checkpoint: CheckpointLike,
    *,
    key_map: KeyMap | None = None,
    allow_missing: str | Iterable[str] = (),
    process_group: ProcessGroup | None = None,
) -> M:
    """Give a module the values of a checkpoint.

    A deferred tensor takes them as its recipe, and only headers are read for it. A tensor that has
    values is overwritten now and in place, so optimisers and FSDP2 keep their references. If such
    a tensor is sharded, every rank of its mesh must call this, and each reads only its shard.

    It works inside or outside `defer`, before or after sharding, on a submodule, and several
    times. Later edits see the saved values. The model's `load_state_dict` hooks run.

    Args:
        model: A module that is deferred, has values, or is partly each.
        checkpoint: A file, a folder or a hub name.
        key_map: Renames the checkpoint's keys: a mapping of prefixes, or a function.
        allow_missing: Patterns of the tensors that stay as they are if the checkpoint lacks them.
        process_group: More ranks that must agree and fail together, such as other pipeline
            stages. Inside `defer`, no ranks do.

    Returns:
        `model`.

    Raises:
        CheckpointError: The checkpoint cannot be read, or does not fit. The model is unchanged,
            unless the fault comes while values are read: the error then names what was overwritten.

    Example:
        >>> from safetensors.torch import save_file
        >>> save_file({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, "layer.safetensors")
        >>> layer = shardinit.load(shardinit.defer(nn.Linear, 2, 2), "layer.safetensors")
        >>> shardinit.materialize(layer).loaded
        ('weight', 'bias')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    with no_modes():
        reshard(model)
        found = slots(model)
        check_not_emptied(found)
        is_live = not any(slot.tensor.is_meta for slot in found)
        ranks = ranks_of((s.tensor for s in found if not s.tensor.is_meta), [process_group])
    if is_recording():
        ranks = Ranks()  # a collective would be recorded
    elif is_live:
        materialize(
            model,
            checkpoint=checkpoint,
            key_map=key_map,
            allow_missing=allow_missing,
            process_group=process_group,
        )
        return model
    with ranks.fail_together():
        planned = defer(_load_recipes, model, checkpoint, key_map, allow_missing)
    with torch.inference_mode(False), no_modes():
        fill_model(model, planned, ranks, same_tensors=process_group is None)
    return model


def _load_recipes(
    model: nn.Module,
    checkpoint: CheckpointLike,
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
) -> Plan:
    """Load the deferred tensors, and return the plan for the live ones. Call it while recording."""
    recording = current_recording()
    with no_modes():
        deferred = [ModelTensor(tied) for tied in ties(slots(model)) if tied[0].tensor.is_meta]
        live = live_tensors(model)
    loading = record_load(
        model,
        [*deferred, *live],
        checkpoint,
        key_map,
        allow_missing,
        lambda target: recording.view(_plain(target)),
    )
    with no_modes():
        recipes = {
            t: Recipe(loading.views[t]).cast(t.tensor.dtype) for t in live if t in loading.views
        }
        check_written(((t.name, recipe) for t, recipe in recipes.items()), "Use shardinit.defer.")
        for target, recipe in recipes.items():
            check_scratch(target.name, recipe, MAX_SCRATCH_BYTES)
        sources = [
            (t, ChosenRecipe("checkpoint", r, None, MAX_SCRATCH_BYTES)) for t, r in recipes.items()
        ]
        unwrapped = {t: parts for t, source in sources if (parts := unwrap(t, source))}
        writes = [(_plain(t), loading.views[t]) for t in deferred if t in loading.views]
        for tensor, view in writes:
            recording.assign(tensor, view)
    for owner, name, value in loading.attributes:
        object.__setattr__(owner, name, value)
    return Plan(sources, None, loading.unused, [], unwrapped)


def _plain(target: ModelTensor) -> Tensor:
    if not is_wrapper(target.tensor):
        return target.tensor
    if (inner := sole_inner(target.tensor)) is None:
        kind = type(target.tensor).__name__
        raise CheckpointError(f"{target.name} is a {kind}. Load before you convert the model.")
    return inner
