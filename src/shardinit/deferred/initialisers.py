"""Record code that fills tensors which already exist: one initialiser, or a model's `init`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardinit._torch import leaves
from shardinit.deferred.placeholders import (
    Attributes,
    adopt,
    restore_module_state,
    untie,
    with_placeholders,
)
from shardinit.deferred.ties import check_no_new_ties
from shardinit.errors import RecordingError
from shardinit.layout import global_shape_of
from shardinit.model import Slot, slots, ties
from shardinit.recipe import Recipe, View, check_written, unwritten_parts
from shardinit.recording import NamedView, Recording


class Recorded(NamedTuple):
    recipes: dict[int, Recipe]  # by the id of each meta tensor
    attributes: Attributes
    left_out: dict[int, View]  # what it wrote to tensors that have values, by their ids


def record_initialiser(
    function: Callable[[Tensor], object],
    shape: Sequence[int],
    dtype: torch.dtype,
    name: str,
    *,
    is_parameter: bool = True,
) -> Recipe:
    """Return the recipe of a tensor that `function` fills. Its first draw is called `name`."""
    recording = Recording()
    tensor = recording.empty(shape, dtype)
    try:
        with torch.no_grad(), recording.active():
            function(tensor)
    finally:
        recording.fill_escaped_constants([tensor])
    view = recording.view(tensor)
    if (view.region.shape, view.dtype) != (tuple(shape), dtype):
        raise RecordingError(f"The initialiser of {name} must not change its shape or dtype.")
    recipe = Recipe(recording.name_draws([NamedView(name, view, is_parameter)])[0])
    check_written([(name, recipe)], "Its initialiser must fill all of its argument, in place.")
    return recipe


def record_init(
    model: nn.Module, init: Callable[[nn.Module], object], *, makes_ties: bool = False
) -> Recorded:
    """Return the recipes that `init(model)` gives, on global shapes. The model is left as it was.

    An `init` that `makes_ties` starts with none, as it does in a constructor. Otherwise a head
    would be drawn over the embedding that it is tied to, and over its padding row.
    """
    before = slots(model)
    groups = ties(slot for slot in before if slot.tensor.is_meta)
    untied = [tied for tied in groups if makes_ties and len(tied) > 1]
    while True:
        recording = Recording()
        after, views, attributes, written = _run_init(recording, model, init, before, untied)
        # Keep a tie that `init` does not make again, or that it needs to reach the tensor at all.
        remade = [
            tied
            for tied in untied
            if all(after[slot.name] is after[tied[0].name] for slot in tied)
            and not unwritten_parts(views[tied[0].name])
        ]
        if len(remade) == len(untied):
            break
        untied = remade
    check_no_new_ties(groups, after)
    attributes += [
        (first.tensor, "requires_grad", after[first.name].requires_grad)
        for first, *_ in groups
        if first.kind == "parameter"
    ]
    named = named_views(groups, [views[first.name] for first, *_ in groups])
    recipes = {
        id(first.tensor): Recipe(view).cast(first.tensor.dtype)
        for (first, *_), view in zip(groups, recording.name_draws(named), strict=True)
    }
    return Recorded(recipes, attributes, written)


def check_ties_of_init(model: nn.Module, init: Callable[[nn.Module], object]) -> None:
    """Raise if `init` would tie parameters that are apart. Its values are not needed."""
    before = slots(model)
    try:
        after, *_ = _run_init(Recording(), model, init, before, [])
    except Exception:  # it may do anything, and nobody has asked for it to run
        return
    check_no_new_ties(ties(slot for slot in before if slot.tensor.is_meta), after)


def named_views(groups: list[list[Slot]], views: list[View]) -> list[NamedView]:
    """Pair the view of each tensor with the first name among its tied slots."""
    return [
        NamedView(tied[0].name, view, tied[0].kind == "parameter" or _has_parameter(tied))
        for tied, view in zip(groups, views, strict=True)
    ]


def _has_parameter(tied: list[Slot]) -> bool:
    return any(slot.kind == "parameter" or slot.is_second_reference for slot in tied)


def _run_init(
    recording: Recording,
    model: nn.Module,
    init: Callable[[nn.Module], object],
    before: list[Slot],
    untied: list[list[Slot]],
) -> tuple[dict[str, Tensor], dict[str, View], Attributes, dict[int, View]]:
    """Run `init`. Return placeholders and views by name, attributes, and live tensors' writes."""
    adopt(recording, before)
    attributes: Attributes = []
    with with_placeholders(recording, before), restore_module_state(model, attributes):
        untie(recording, untied)
        live = [s for s in before if not s.tensor.is_meta and s.get().is_meta]
        states = [recording.view(slot.get()).state for slot in live]
        with torch.no_grad(), recording.active():
            init(model)
        after = {slot.name: slot.tensor for slot in slots(model)}
        _check_same_tensors(before, after)
        views = {s.name: recording.view(after[s.name]) for s in before if s.tensor.is_meta}
        written = {
            id(slot.tensor): view
            for slot, state in zip(live, states, strict=True)
            if slot.name in after and (view := recording.view(after[slot.name])).state is not state
        }
    recording.fill_escaped_constants()
    plain = [change for change in attributes if not [*leaves(change[2], Tensor)]]
    return after, views, plain, written


def _check_same_tensors(before: list[Slot], after: dict[str, Tensor]) -> None:
    old = {slot.name: slot.tensor for slot in before}
    changed = [name for name, tensor in after.items() if tensor.is_meta and name not in old]
    changed += [
        name
        for name, tensor in old.items()
        if tensor.is_meta and (name not in after or after[name].shape != global_shape_of(tensor))
    ]
    if changed:
        raise RecordingError(
            f"The model's init adds, removes or reshapes {', '.join(changed)}. It may only "
            "write values. Make such changes with shardinit.defer(edit, model)."
        )
