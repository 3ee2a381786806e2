"""`materialize(checkpoint=...)` loads after every edit. Refuse where that would be wrong."""

import os
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from shardinit._torch import map_leaves
from shardinit.checkpoint import KeyMap
from shardinit.deferred import EarlierRecordings, earlier_names, recipe_of
from shardinit.errors import CheckpointError
from shardinit.messages import listed
from shardinit.model import ModelTensor, join, without_indices
from shardinit.recipe import Copy, Recipe, View, Write, name_draws, reachable, saved_in
from shardinit.recording import StorageHistories, recording
from shardinit.weights.load_plan import Loading, record_load

_ADVICE = (
    "Load before you edit: call shardinit.load(model, checkpoint) on the model as it was saved, "
    "then make the edit inside defer, and leave checkpoint= out."
)


def plan_loading(
    model: nn.Module,
    targets: list[ModelTensor],
    checkpoint: str | os.PathLike[str],
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
) -> Loading:
    """What `checkpoint` would give `targets`. The model is not changed."""
    views = {
        t: (recipe_of(t.slots) or Recipe.lost(t.tensor, "not made by defer")).view
        for t in targets
        if t.tensor.is_meta
    }
    histories = StorageHistories(EarlierRecordings())
    with recording(histories):
        loading = record_load(model, targets, checkpoint, key_map, allow_missing, views.__getitem__)
    loading.attributes[:] = [
        (owner, name, map_leaves(value, Tensor, lambda t: histories.values(t, "A load hook")))
        for owner, name, value in loading.attributes
    ]
    name_draws([(target.name, view) for target, view in loading.views.items()])
    _check_none_moved(model, loading)
    missing = {t: views[t] for t in views if t.is_persistent and t not in loading.views}
    if missing:
        _check_none_derived(missing, {t: views[t] for t in loading.views if t in views})
    return loading


def _check_none_moved(model: nn.Module, loading: Loading) -> None:
    """Raise if the checkpoint fits the model as it was before an edit moved its modules."""
    unused = set(map(without_indices, loading.unused))
    for within_defer in (False, True):
        earlier = earlier_names(model, within_defer=within_defer)
        firsts = (target.slots[0] for target in loading.views)
        moved = {
            s.name: join(earlier[s.module_name], s.path) for s in firsts if s.module_name in earlier
        }
        if not moved or not all(old in loading.names for old in moved.values()):
            continue
        # A constructor may reorder its own layers, but then the checkpoint has none left over.
        keys = (
            saved.key
            for t, view in loading.views.items()
            if t.name in moved
            for saved in saved_in(view)
        )
        if not within_defer or not unused.isdisjoint(map(without_indices, keys)):
            raise CheckpointError(
                f"An edit has renamed tensors, so a key may mean another one: "
                f"{listed((f'{new} was {old}' for new, old in moved.items()), limit=3)}. {_ADVICE} "
                "If the checkpoint is of the edited model, call load after the edit."
            )


def _check_none_derived(
    missing: Mapping[ModelTensor, View], replaced: Mapping[ModelTensor, View]
) -> None:
    """Raise for a tensor that would keep what it made of another's values before the load."""
    behind = {write: t.name for t, view in replaced.items() for write in reachable(view)}
    own = {write for view in replaced.values() for write in _own_writes(view)}
    stale = [
        f"{target.name} (from {behind[write]})"
        for target, view in missing.items()
        if (write := _derived_from(view, behind, own))
    ]
    if stale:
        raise CheckpointError(
            f"These tensors are not in the checkpoint, and were made from values that it replaces: "
            f"{listed(stale)}. {_ADVICE}"
        )


def _own_writes(view: View) -> list[Write]:
    """The writes to the tensor itself, also before a cast. Not those to what it is a copy of."""
    found = list(view.live)
    for write in found:
        if isinstance(write.step, Copy) and write.step.source.dtype != write.dtype:
            found += write.step.source.live
    return found


def _derived_from(view: View, behind: Mapping[Write, str], own: set[Write]) -> Write | None:
    """A write behind a replaced tensor that `view` computes from, or that an edit copied to it."""
    work = [(write, False, False) for write in view.live]
    seen = set(work)
    for write, computed, edited in work:
        if write in behind:
            is_drawn = write.traits.is_random or write.traits.is_saved
            if (computed and is_drawn) or ((computed or edited) and write in own):
                return write
            continue
        step = write.step
        computed |= not isinstance(step, Copy)
        edited |= (
            isinstance(step, Copy) and not step.in_constructor and step.source.dtype == write.dtype
        )
        fresh = {(w, computed, edited) for source in write.inputs for w in source.live} - seen
        seen |= fresh
        work += fresh
    return None
