"""Refuse a load that comes after an edit, where loading first would give another model."""

from collections.abc import Collection, Iterable, Mapping

from torch import nn

from shardinit.deferred import earlier_names, recipe_of
from shardinit.errors import CheckpointError
from shardinit.messages import listed
from shardinit.model import ModelTensor, join, without_indices
from shardinit.recipe import Copy, View, Write, reachable, saved_in

_LOAD_FIRST = (
    "Load before you edit: call shardinit.load(model, checkpoint) on the model as it was saved, "
    "then make the edit inside defer, and do not load again."
)


def check_earlier_edits(
    model: nn.Module,
    targets: Iterable[ModelTensor],
    loaded: Mapping[ModelTensor, View],
    saved_names: Collection[str],
    unused: Collection[str],
    *,
    is_last: bool,
) -> None:
    """Raise if the checkpoint seems to be of the model as it was before an edit.

    Args:
        model: The module that is loaded.
        targets: The tensors that were looked for in the checkpoint.
        loaded: The new values of those that were found.
        saved_names: The checkpoint's keys, as names in the model.
        unused: The keys that nothing reads.
        is_last: False for `load`, whose caller has put it after the edit. That is refused only
            if keys are left over.
    """
    # A constructor may reorder its own layers, so those moves count only beside left-over keys.
    moved = _moved(model, loaded, saved_names, since_built=True) if unused else {}
    if _has_left_over_siblings(moved, loaded, unused):
        raise _renamed(moved, has_left_overs=True)
    if not is_last:
        return
    if moved := _moved(model, loaded, saved_names, since_built=False):
        raise _renamed(moved, has_left_overs=_has_left_over_siblings(moved, loaded, unused))
    deferred = [target for target in targets if target.tensor.is_meta]
    if any(target.is_persistent and target not in loaded for target in deferred):
        before = {t: recipe.view for t in deferred if (recipe := recipe_of(t.slots))}
        _check_none_derived(
            {t: view for t, view in before.items() if t.is_persistent and t not in loaded},
            {t: view for t, view in before.items() if t in loaded},
        )


def _moved(
    model: nn.Module,
    loaded: Iterable[ModelTensor],
    saved_names: Collection[str],
    *,
    since_built: bool,
) -> dict[str, str]:
    """Return the earlier name of each loaded tensor that has moved, if all of those are saved."""
    earlier = earlier_names(model, since_built=since_built)
    firsts = (target.slots[0] for target in loaded)
    moved = {
        s.name: join(earlier[s.module_name], s.path) for s in firsts if s.module_name in earlier
    }
    return moved if all(old in saved_names for old in moved.values()) else {}


def _has_left_over_siblings(
    moved: Collection[str], loaded: Mapping[ModelTensor, View], unused: Collection[str]
) -> bool:
    """Return whether an unused key differs only in its indices from that of a moved tensor."""
    keys = (s.key for t, view in loaded.items() if t.name in moved for s in saved_in(view))
    return bool(moved) and not {*map(without_indices, unused)}.isdisjoint(
        map(without_indices, keys)
    )


def _renamed(moved: Mapping[str, str], *, has_left_overs: bool) -> CheckpointError:
    otherwise = (
        "Or rename the keys of those modules with key_map, and leave the others out."
        if has_left_overs
        else "If the checkpoint is of the edited model, call load after the edit."
    )
    shown = listed((f"{new} was {old}" for new, old in moved.items()), limit=3)
    return CheckpointError(
        f"An edit has renamed tensors, so a key may mean another one: {shown}. "
        f"{_LOAD_FIRST} {otherwise}"
    )


def _check_none_derived(
    missing: Mapping[ModelTensor, View], replaced: Mapping[ModelTensor, View]
) -> None:
    """Raise for a missing tensor that was made from values which the load replaces."""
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
            f"{listed(stale)}. {_LOAD_FIRST} If they should keep the values from before the "
            "load, call shardinit.load on the whole model in place of passing checkpoint=."
        )


def _own_writes(view: View) -> list[Write]:
    """Return the writes to the tensor itself, also before a cast, and not to what it copies."""
    found = list(view.live)
    for write in found:
        if isinstance(write.step, Copy) and write.step.source.dtype != write.dtype:
            found += write.step.source.live
    return found


def _derived_from(view: View, behind: Mapping[Write, str], own: set[Write]) -> Write | None:
    """Return a write in `behind` that `view` is computed from, or is a copy of.

    `behind` has all writes that replaced tensors depend on, and `own` those made to them directly.
    """
    work = [(write, False, False) for write in view.live]
    seen = set(work)
    for write, computed, copied in work:
        if write in behind:
            is_drawn = write.traits.is_random or write.traits.is_saved
            if (computed and is_drawn) or ((computed or copied) and write in own):
                return write
            continue
        step = write.step
        computed |= not isinstance(step, Copy)
        copied |= isinstance(step, Copy) and step.source.dtype == write.dtype
        fresh = {(w, computed, copied) for source in write.inputs for w in source.live} - seen
        seen |= fresh
        work += fresh
    return None
