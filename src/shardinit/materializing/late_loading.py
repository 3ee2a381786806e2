"""`materialize(checkpoint=...)` loads after every edit. Refuse where that would be wrong."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from shardinit._torch import map_leaves
from shardinit.deferred import recipe_of
from shardinit.errors import CheckpointError
from shardinit.formats import CheckpointLike, KeyMap
from shardinit.materializing.load_plan import LOAD_FIRST, Loading, check_none_moved, record_load
from shardinit.messages import listed
from shardinit.model import ModelTensor
from shardinit.recipe import Copy, Recipe, View, Write, name_draws, reachable
from shardinit.recording import Recording


def plan_loading(
    model: nn.Module,
    targets: list[ModelTensor],
    checkpoint: CheckpointLike,
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
) -> Loading:
    """What `checkpoint` would give `targets`. The model is not changed."""
    views = {
        t: (recipe_of(t.slots) or Recipe.lost(t.tensor, "not made by defer")).view
        for t in targets
        if t.tensor.is_meta
    }
    recording = Recording()
    with recording.active():
        loading = record_load(model, targets, checkpoint, key_map, allow_missing, views.__getitem__)
    loading.attributes[:] = [
        (owner, name, map_leaves(value, Tensor, lambda t: recording.compute(t, "A load hook")))
        for owner, name, value in loading.attributes
    ]
    name_draws([(target.name, view) for target, view in loading.views.items()])
    check_none_moved(model, loading, within_defer=False)
    missing = {t: views[t] for t in views if t.is_persistent and t not in loading.views}
    if missing:
        _check_none_derived(missing, {t: views[t] for t in loading.views if t in views})
    return loading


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
            f"{listed(stale)}. {LOAD_FIRST}"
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
