"""`load`: saved values become the recipes of deferred tensors, and overwrite live ones."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from shardinit._torch import interrupt_safe, is_wrapper, no_modes, sole_inner
from shardinit.collector import paused_collector
from shardinit.deferred import defer, describe_own_shards, set_attribute_
from shardinit.errors import CheckpointError, RecordingError, UninitializedError
from shardinit.formats import CheckpointLike, open_checkpoint
from shardinit.layout import PlainShard, has_no_values, is_distributed, is_plain_shard, ranks_of
from shardinit.materializing.live import check_writable, live_tensors, reshard, takes_a_recipe
from shardinit.materializing.loading.keys import KeyMap
from shardinit.materializing.loading.other_models import OtherModel
from shardinit.materializing.loading.planning import Loading, plan_loading
from shardinit.materializing.materializing import fill_model
from shardinit.materializing.plan import Plan
from shardinit.materializing.targets import ChosenRecipe, check_not_emptied
from shardinit.materializing.unguarded import no_guard
from shardinit.messages import listed
from shardinit.model import ModelTensor, slots, ties
from shardinit.ranks import Ranks
from shardinit.recipe import MAX_SCRATCH_BYTES, View, cut
from shardinit.recording import current_recording, is_recording

M = TypeVar("M", bound=nn.Module)


@interrupt_safe
@paused_collector()
def load(
    model: M,
    checkpoint: CheckpointLike | nn.Module | Sequence[nn.Module],
    *,
    key_map: KeyMap | None = None,
    allow_missing: str | Iterable[str] = (),
    verify: bool = True,
    process_group: ProcessGroup | None = None,
) -> M:
    """Give a module the values of a checkpoint, or of another model.

    A deferred tensor takes them as its recipe, and only headers are read for it. A tensor that has
    values is overwritten now and in place, so optimisers and FSDP2 keep their references. If such
    a tensor is sharded, every rank of its mesh must call this, and each reads only its shard.

    It works inside or outside `defer`, before or after sharding, on a submodule, and several
    times. Later edits see the saved values. The model's `load_state_dict` hooks run.

    From another model, it copies the state dict in place, across layouts, dtypes and devices, in
    bounded scratch. Both must have values, and every rank of their meshes must call. Where ranks
    hold different parts, as in a pipeline, pass `process_group`. A rank with no part of one of the
    models passes an empty `nn.Module()` for it. Buffers come from the first rank that has them.

    Args:
        model: A module that is deferred, has values, or is partly each.
        checkpoint: A file, a folder, a hub name, another model, or this rank's stages of one.
        key_map: Renames the checkpoint's keys: a mapping of prefixes, or a function.
        allow_missing: Patterns of the tensors that stay as they are if the checkpoint lacks them.
        verify: Whether weights that `save` wrote must be of one save and match their checksums,
            and whether the ranks' own copies of the files are compared.
            Deferred tensors are verified when `materialize` reads them. For another model, whether
            the replicas of its parameters are compared.
        process_group: More ranks that must agree and fail together, such as other pipeline
            stages. Inside `defer`, no ranks do.

    Returns:
        `model`.

    Raises:
        CheckpointError: The checkpoint cannot be read, or does not fit. The model is unchanged,
            unless the fault comes while values are read: the error then names what was overwritten.
        UninitializedError: Values are to go from one model to another, and either is deferred.

    Examples:
        >>> from safetensors.torch import save_file
        >>> save_file({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, "layer.safetensors")
        >>> layer = shardinit.load(shardinit.defer(nn.Linear, 2, 2), "layer.safetensors")
        >>> shardinit.materialize(layer).loaded
        ('weight', 'bias')
        >>> shardinit.load(nn.Linear(2, 2, dtype=torch.bfloat16), layer).bias.tolist()
        [1.0, 1.0]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    in_defer = is_recording()
    if isinstance(checkpoint, nn.Module | Sequence) and not isinstance(checkpoint, str):
        if in_defer:
            raise RecordingError(
                "Inside defer, load takes no live model. Materialize defer's result, then load."
            )
        _load_from_model(model, checkpoint, key_map, allow_missing, verify, process_group)
        return model
    with no_modes():
        reshard(model)
        describe_own_shards(model)
        found = slots(model)
        deferred = [ModelTensor(tied) for tied in ties(found) if takes_a_recipe(tied[0].tensor)]
        live = live_tensors(model)
        # Inside `defer`, other ranks may be running other code.
        ranks = Ranks() if in_defer else ranks_of((t.tensor for t in live), [process_group])
    stays_deferred = in_defer or bool(deferred)
    with torch.inference_mode(False), contextlib.nullcontext() if in_defer else no_guard():
        with ranks.fail_together():
            with no_modes():
                check_not_emptied(found)
                if not verify:
                    checkpoint = open_checkpoint(checkpoint, verify=False)
            targets = [*deferred, *live]
            loading = plan_loading(
                model, targets, checkpoint, key_map, allow_missing, is_last=False
            )
            with no_modes():
                for target in filter(loading.views.__contains__, deferred):
                    _check_takes_a_recipe(target, in_defer)
                in_place = _plan_in_place(loading, live)
            if not stays_deferred:
                in_place.attributes.extend(loading.attributes)
        with no_modes():
            fill_model(
                model,
                in_place,
                ranks,
                same_tensors=process_group is None,
                progress=None,
                verify=verify,
            )
    if stays_deferred:
        defer(_assign_recipes, model, deferred, loading)
    return model


@no_guard()
def _load_from_model(
    model: nn.Module,
    other: nn.Module | Sequence[nn.Module],
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
    verify: bool,
    process_group: ProcessGroup | None,
) -> None:
    with torch.inference_mode(False), no_modes():
        source = OtherModel(other, model, process_group, compare_replicas=verify)
        plan = Plan.of([])

        def make_plan() -> None:
            nonlocal plan
            found = slots(model)
            check_not_emptied(found)
            if empty := [slot.name for slot in found if has_no_values(slot.tensor)]:
                raise UninitializedError(
                    f"The model to load into has no memory for {listed(empty)}, and another "
                    "model's values cannot wait for it. Call shardinit.materialize first."
                )
            if live := live_tensors(model):
                loading = plan_loading(
                    model, live, source.checkpoint, key_map, allow_missing, is_last=False
                )
                plan = _plan_in_place(loading, live)
                source.check_can_give({t: chosen.recipe for t, chosen in plan.sources})
                plan.attributes.extend(loading.attributes)

        source.run(make_plan)  # extra state and load hooks may read values
        fill_model(model, plan, source.ranks, same_tensors=False, verify=False, run=source.run)


def _check_takes_a_recipe(target: ModelTensor, in_defer: bool) -> None:
    """Raise now for a deferred tensor that `_assign_recipes` could not write to."""
    tensor = target.tensor
    check_writable(target)
    if is_distributed(tensor) and not is_plain_shard(tensor):
        if in_defer:  # `defer` has put placeholders only into the modules that it was given
            raise CheckpointError(
                f"{target.name} is sharded. Pass the model to defer, as in defer(edit, model)."
            )
    elif is_wrapper(tensor) and sole_inner(tensor) is None:
        name = type(tensor).__name__
        raise CheckpointError(f"{target.name} is a {name}. Load before you convert the model.")


def _plan_in_place(loading: Loading, live: list[ModelTensor]) -> Plan:
    recipes = loading.recipes(live)
    if drawn := [target.name for target, recipe in recipes.items() if recipe.is_random]:
        raise CheckpointError(
            f"A load hook draws random values for {listed(drawn)}, and load has no seed. Call "
            "shardinit.materialize(model, checkpoint=..., seed=...) instead."
        )
    return Plan.of(
        [(t, ChosenRecipe("checkpoint", r, None, MAX_SCRATCH_BYTES)) for t, r in recipes.items()]
    )


def _assign_recipes(model: nn.Module, deferred: list[ModelTensor], loading: Loading) -> None:
    """Record the load as an edit of `model`. Call it inside `defer`."""
    recording = current_recording()
    with no_modes():
        for target in filter(loading.views.__contains__, deferred):
            tensor, view = _plain(target.slots[0].get()), loading.views[target]
            if is_plain_shard(tensor):  # made in this very recording, so it has no placeholder
                local = recording.view(tensor)
                view = View(cut(view, PlainShard.of(tensor), local), local.region)
            recording.assign(tensor, view)
    for owner, name, value in loading.recorded_attributes:
        set_attribute_(owner, name, value)
    if loading.recorded_attributes and loading.recording is not recording:
        with no_modes():
            for slot in slots(model):
                if loading.recording.made(slot.tensor):
                    recording.adopt(slot.tensor, loading.recording.view(slot.tensor))


def _plain(tensor: Tensor) -> Tensor:
    inner = sole_inner(tensor) if is_wrapper(tensor) else None
    return tensor if inner is None else inner
