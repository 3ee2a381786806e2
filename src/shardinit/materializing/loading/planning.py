"""`plan_loading`: match a checkpoint to a model, and record the new values. Nothing is read."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from shardinit._torch import leaves, map_leaves, no_modes
from shardinit.deferred import Attributes
from shardinit.errors import CheckpointError
from shardinit.formats import Checkpoint, CheckpointLike, open_checkpoint
from shardinit.materializing.live import check_writable
from shardinit.materializing.loading.conversion import Conversion, converted_for, with_ties_compared
from shardinit.materializing.loading.edits import check_earlier_edits
from shardinit.materializing.loading.hooks import HookResults, record_load_state_dict
from shardinit.materializing.loading.keys import KeyMap
from shardinit.materializing.loading.mismatches import (
    dtype_message,
    missing_message,
    rearranged_message,
    shape_message,
    unplaced_message,
)
from shardinit.model import ModelTensor, is_extra_state, match_tensors, persistent_tensors
from shardinit.recipe import Recipe, View, check_written, name_draws, saved_in
from shardinit.recording import Recording, current_recording, is_recording, view_of

SETTINGS_READERS: list[Callable[[nn.Module, Checkpoint], Attributes]] = []
"""Each returns the attributes that one library takes from the configs beside the weights."""

_LOG = logging.getLogger("shardinit")


@dataclass(frozen=True)
class Loading:
    """What a checkpoint gives a model."""

    views: dict[ModelTensor, View]  # the new values
    unused: tuple[str, ...]  # keys that nothing reads
    recorded_attributes: Attributes  # set by hooks and by `set_extra_state`
    recording: Recording  # to which the tensors among those belong

    def recipes(self, targets: Iterable[ModelTensor]) -> dict[ModelTensor, Recipe]:
        """Return the recipe of each of `targets` that is loaded. Raise if a hook left gaps."""
        found = {t: Recipe(self.views[t]).cast(t.tensor.dtype) for t in targets if t in self.views}
        check_written(((t.name, recipe) for t, recipe in found.items()), "Use shardinit.defer.")
        return found

    @functools.cached_property
    def attributes(self) -> Attributes:
        """The attributes that hooks set, with real tensors. Their values are read now."""
        compute = functools.partial(self.recording.compute, purpose="A load hook")
        return [
            (owner, name, map_leaves(value, Tensor, compute))
            for owner, name, value in self.recorded_attributes
        ]


def plan_loading(
    model: nn.Module,
    targets: list[ModelTensor],
    checkpoint: CheckpointLike,
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
    *,
    is_last: bool = True,
) -> Loading:
    """Return what `checkpoint` gives `targets`, or raise. It may be called while recording.

    Args:
        model: The module whose names the keys are matched to. It is not changed.
        targets: The tensors to load, deferred or live. Keys of its other tensors go unused.
        checkpoint: A path, a URL, a hub name or an open checkpoint.
        key_map: Renames the checkpoint's keys.
        allow_missing: Patterns of the targets that the checkpoint may lack.
        is_last: Whether the load follows all edits because `checkpoint=` has no other moment.
            With `load`, the user has chosen the moment, so fewer edits are in doubt.
    """
    wanted = {name for target in targets if target.is_persistent for name in target.names}
    allowed: set[str] = set()
    for pattern in [allow_missing] if isinstance(allow_missing, str) else allow_missing:
        allowed |= match_tensors(pattern, model, wanted, strict=False)
    with no_modes():
        opened, state = open_checkpoint(checkpoint), persistent_tensors(model)

    is_nested = is_recording()
    recording = current_recording() if is_nested else Recording()
    with contextlib.nullcontext() if is_nested else recording.active():
        saved = converted_for(model, state, opened, key_map, wanted)
        given = {
            name: t for name, t in saved.tensors.items() if name in wanted or name not in state
        }
        given = with_ties_compared(given, targets)
        with no_modes():
            for target in targets:
                if not target.tensor.is_meta and not given.keys().isdisjoint(target.names):
                    check_writable(target)
        try:
            results = record_load_state_dict(model, targets, given, in_defer=is_nested)
        except RuntimeError as error:
            message = shape_message({name: state[name] for name in state if name in wanted}, given)
            raise CheckpointError(f"{opened.name}: {saved.refusal or message or error}") from error
        used = {source.key for view in results.views.values() for source in saved_in(view)}
        unread = _unread(saved, state, results, used)

    unused = tuple(key for key in opened.tensors if key not in used and not is_extra_state(key))
    if not used and state.keys().isdisjoint(saved.tensors):
        allowed.clear()  # a checkpoint that fits nothing is a mistake, whatever is allowed
    missing = _missing(targets, results, saved, allowed)
    miscast = dtype_message(results.views, unused, saved.packed_keys)
    lacking = rearranged_message(missing, unused, saved.packed_keys)
    _raise_any(opened, saved, lacking or missing_message(missing, unused), miscast)
    check_earlier_edits(model, targets, results.views, saved.tensors, unused, is_last=is_last)
    _raise_any(opened, saved, unplaced_message(model, unread, opened.tensors))
    if is_last:  # after `load`, `defer` names what the hooks have drawn
        name_draws([(target.name, view) for target, view in results.views.items()])
    _LOG.info("%s: %d keys fit the model, and %d are unused", opened.name, len(used), len(unused))
    with no_modes():
        settings = [each for read in SETTINGS_READERS for each in read(model, opened)]
    return Loading(results.views, unused, [*results.attributes, *settings], recording)


def _missing(
    targets: list[ModelTensor], results: HookResults, saved: Conversion, allowed: set[str]
) -> list[str]:
    """Return the names of the targets that the checkpoint should have, and lacks."""
    return [
        target.name
        for target in targets
        if target.is_persistent
        and target not in results.views
        and target not in results.kept
        and allowed.isdisjoint(target.names)
        and not all(name in saved.never_saved for name in target.names)
    ]


def _unread(
    saved: Conversion, state: Mapping[str, Tensor], results: HookResults, used: set[str]
) -> dict[str, str]:
    """Return the keys that nothing reads or ignores, each with the name that it would have."""
    in_attributes = leaves([value for *_, value in results.attributes], Tensor)
    used = used | {source.key for tensor in in_attributes for source in saved_in(view_of(tensor))}
    unread: dict[str, str] = {}
    for name in (name for name in results.left_over if name not in state):
        tensor, place = saved.tensors.get(name), saved.unmatched.get(name, name)
        if place is not None and isinstance(tensor, Tensor) and not is_extra_state(name):
            keys = [source.key for source in saved_in(view_of(tensor))]
            if used.isdisjoint(keys):
                unread |= dict.fromkeys(keys, place)
    return unread


def _raise_any(checkpoint: Checkpoint, saved: Conversion, *messages: str) -> None:
    if any(messages):  # for undecoded weights, their advice would leave the model at random
        messages = (saved.refusal,) if saved.refusal else messages
        raise CheckpointError(f"{checkpoint.name}: " + "\n".join(filter(None, messages)))
