"""Record the model's own `load_state_dict` on a checkpoint. No values are read."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from shardinit._torch import EXTRA_STATE_KEY, leaves, no_modes
from shardinit.deferred import Attributes, earlier_names
from shardinit.errors import CheckpointError
from shardinit.formats import (
    Checkpoint,
    CheckpointLike,
    ExtraState,
    KeyMap,
    open_checkpoint,
    renamed,
)
from shardinit.materializing.conversion import CONVERTERS, Conversion
from shardinit.materializing.live import check_writable, present_values, snapshot_if_read
from shardinit.materializing.mismatches import dtype_message, missing_message, shape_message
from shardinit.materializing.state_dicts import written_by_load
from shardinit.materializing.tied_copies import one_of_equals
from shardinit.materializing.unplaced import unplaced_message
from shardinit.messages import listed
from shardinit.model import (
    ModelTensor,
    join,
    match_tensors,
    named_modules,
    persistent_tensors,
    without_indices,
)
from shardinit.recipe import View, saved_in
from shardinit.recording import tensor_of, view_of
from shardinit.sources import LazyTensor

LOAD_FIRST = (
    "Load before you edit: call shardinit.load(model, checkpoint) on the model as it was saved, "
    "then make the edit inside defer, and do not load again."
)


@dataclass(frozen=True)
class Loading:
    """What loading a checkpoint does to a model."""

    views: dict[ModelTensor, View] = field(default_factory=dict)  # the new values
    attributes: Attributes = field(default_factory=list)  # set by hooks and by `set_extra_state`
    names: Collection[str] = ()  # of the saved tensors, after `key_map` and the converters
    unused: tuple[str, ...] = ()  # keys that nothing reads


def record_load(
    model: nn.Module,
    targets: list[ModelTensor],
    checkpoint: CheckpointLike,
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
    values_of: Callable[[ModelTensor], View],
) -> Loading:
    """Find `targets` in `checkpoint`, or raise. Call it while recording. It changes no model.

    `values_of` gives the recipe that a meta tensor has so far.
    """
    wanted = {name for target in targets if target.is_persistent for name in target.names}
    allowed: set[str] = set()
    for pattern in [allow_missing] if isinstance(allow_missing, str) else allow_missing:
        allowed |= match_tensors(pattern, model, wanted, strict=False)
    with no_modes():
        opened, state = open_checkpoint(checkpoint), persistent_tensors(model)
        live = [target for target in targets if not target.tensor.is_meta]
        present = {target: present_values(target) for target in live}

    converted = _state_dict(model, state, opened, key_map, wanted)
    found, never_saved = converted.tensors, converted.never_saved
    given = {name: value for name, value in found.items() if name in wanted or name not in state}
    for target in targets:
        copies = [given[name] for name in target.names if name in given]
        if len(copies) > 1 and all(copy.shape == target.tensor.shape for copy in copies):
            given |= dict.fromkeys(target.names, one_of_equals(copies, target.tensor.dtype))
    with no_modes():
        for target in live:
            if not given.keys().isdisjoint(target.names):
                check_writable(target)
    try:
        written, attributes, left = written_by_load(
            model, targets, given, lambda t: present[t] if t in present else values_of(t)
        )
    except RuntimeError as error:
        message = shape_message({name: state[name] for name in state if name in wanted}, given)
        raise CheckpointError(f"{opened.name}: {message or error}") from error
    views = {target: view for target, view in written.items() if view is not None}

    used = {saved.key for view in views.values() for saved in saved_in(view)}
    unused = tuple(key for key in opened.tensors if key not in used and not _is_extra(key))
    # Whatever is allowed, a checkpoint that fits nothing is a mistake.
    fits = bool(used) or not state.keys().isdisjoint(found)
    missing = [
        target.name
        for target in targets
        if target.is_persistent
        and target not in written
        and not (fits and allowed.intersection(target.names))
        and not all(name in never_saved for name in target.names)
    ]
    if any(problems := [missing_message(missing, unused), dtype_message(views, unused)]):
        raise CheckpointError(f"{opened.name}: " + "\n".join(filter(None, problems)))
    loading = Loading(views, attributes, set(found), unused)
    check_none_moved(model, loading, within_defer=True)
    unread = _unread(converted, [name for name in left if name not in state], attributes, used)
    if message := unplaced_message(model, unread, opened.tensors):
        raise CheckpointError(f"{opened.name}: {message}")
    with no_modes():
        snapshot_if_read(present.values(), views.values())
    return loading


def _unread(
    converted: Conversion, names: Iterable[str], attributes: Attributes, used: set[str]
) -> dict[str, str]:
    """Of `names`, those that nothing reads or ignores: each key, and its name in the model."""
    kept = leaves([value for *_, value in attributes], Tensor)
    used = used | {saved.key for tensor in kept for saved in saved_in(view_of(tensor))}
    unread: dict[str, str] = {}
    for name in names:
        tensor, place = converted.tensors.get(name), converted.unmatched.get(name, name)
        if place is not None and isinstance(tensor, Tensor) and not _is_extra(name):
            keys = [saved.key for saved in saved_in(view_of(tensor))]
            if used.isdisjoint(keys):
                unread |= dict.fromkeys(keys, place)
    return unread


def check_none_moved(model: nn.Module, loading: Loading, *, within_defer: bool) -> None:
    """Raise if the checkpoint fits the model as it was before an edit moved its modules.

    `within_defer` counts all moves since a module was built, but only where keys are left over:
    a constructor may reorder its own layers, and a checkpoint may be of the edited model.
    """
    if within_defer and not loading.unused:
        return
    earlier = earlier_names(model, within_defer=within_defer)
    firsts = (target.slots[0] for target in loading.views)
    moved = {
        s.name: join(earlier[s.module_name], s.path) for s in firsts if s.module_name in earlier
    }
    if not moved or not all(old in loading.names for old in moved.values()):
        return
    keys = (s.key for t, view in loading.views.items() if t.name in moved for s in saved_in(view))
    if not set(map(without_indices, loading.unused)).isdisjoint(map(without_indices, keys)):
        otherwise = "Or rename the keys of those modules with key_map, and leave the others out."
    elif within_defer:
        return
    else:
        otherwise = "If the checkpoint is of the edited model, call load after the edit."
    raise CheckpointError(
        f"An edit has renamed tensors, so a key may mean another one: "
        f"{listed((f'{new} was {old}' for new, old in moved.items()), limit=3)}. {LOAD_FIRST} "
        + otherwise
    )


def _state_dict(
    model: nn.Module,
    state: dict[str, Tensor],
    opened: Checkpoint,
    key_map: KeyMap | None,
    wanted: set[str],
) -> Conversion:
    """The checkpoint under the model's names, with its extra state."""
    contents: dict[str, LazyTensor | ExtraState] = {**opened.tensors, **opened.extra_state}
    takers = {
        name
        for name, module in (named_modules(model) if opened.extra_state else ())
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }
    own: dict[str, Any] = {}
    foreign = {}
    for name, saved in renamed(contents, key_map, state).items():
        if isinstance(saved, ExtraState):
            if name.rpartition(".")[0] in takers:  # another's may not even be readable
                with no_modes():
                    own[name] = saved.read()
        # Some conversions keep the name and the shape, and would scramble a model's own state dict.
        elif _is_extra(name) or (
            opened.is_state_dict and name in state and state[name].shape == saved.shape
        ):
            own[name] = tensor_of(saved)
        else:
            foreign[name] = tensor_of(saved)
    conversion = Conversion(foreign)
    for convert in CONVERTERS:
        conversion = convert(model, conversion, wanted - own.keys())
    return replace(conversion, tensors={**conversion.tensors, **own})


def _is_extra(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE_KEY
