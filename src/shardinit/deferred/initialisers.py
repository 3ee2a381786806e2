"""Record code that fills tensors which already exist: one initialiser, or a model's `init`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shardinit._torch import leaves
from shardinit.deferred.placeholders import Attributes, adopt, undone, untie, with_placeholders
from shardinit.deferred.values import EarlierRecordings
from shardinit.errors import RecordingError
from shardinit.model import Slot, slots, ties
from shardinit.recipe import Recipe, View, check_written, name_draws, unwritten_parts
from shardinit.recording import Held, StorageHistories, fill_escaped_constants, recording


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
    """The recipe of a tensor that `function` fills in place. Its first draw is called `name`."""
    histories = StorageHistories(EarlierRecordings())
    tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
    histories.start(tensor)
    try:
        with torch.no_grad(), recording(histories):
            function(tensor)
    finally:
        fill_escaped_constants(histories, {tensor.untyped_storage()})
    recipe = Recipe(histories.read(tensor))
    if (recipe.shape, recipe.dtype) != (tuple(shape), dtype):
        raise RecordingError(f"The initialiser of {name} must not change its shape or dtype.")
    name_draws([(name, recipe.view)])
    recipe = Recipe(histories.seeds.settled([Held(recipe.view, is_parameter)])[0])
    check_written([(name, recipe)], "Its initialiser must fill all of its argument, in place.")
    return recipe


def record_init(
    model: nn.Module, init: Callable[[nn.Module], object], *, makes_ties: bool = False
) -> Recorded:
    """The recipes that `init(model)` gives, on global shapes. The model is left as it was.

    An `init` that `makes_ties` starts with none, as it does in a constructor. Otherwise a head
    would be drawn over the embedding that it is tied to, and over its padding row.
    """
    before = slots(model)
    groups = ties(slot for slot in before if slot.tensor.is_meta)
    untied = [tied for tied in groups if makes_ties and len(tied) > 1]
    while True:
        histories = StorageHistories(EarlierRecordings())
        after, views, attributes, written = _run_init(histories, model, init, before, untied)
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
    _check_no_new_ties(groups, after)
    attributes += [
        (first.tensor, "requires_grad", after[first.name].requires_grad)
        for first, *_ in groups
        if first.kind == "parameter"
    ]
    name_draws([(first.name, views[first.name]) for first, *_ in groups])
    settled = with_own_seeds(histories, groups, [views[first.name] for first, *_ in groups])
    recipes = {
        id(first.tensor): Recipe(view).cast(first.tensor.dtype)
        for (first, *_), view in zip(groups, settled, strict=True)
    }
    return Recorded(recipes, attributes, written)


def with_own_seeds(
    histories: StorageHistories, groups: list[list[Slot]], views: list[View]
) -> list[View]:
    """`views`, with torch's exact values for the buffers and attributes that the code seeded."""
    held = [
        Held(view, any(slot.kind == "parameter" or slot.is_second_reference for slot in tied))
        for tied, view in zip(groups, views, strict=True)
    ]
    return histories.seeds.settled(held)


def _run_init(
    histories: StorageHistories,
    model: nn.Module,
    init: Callable[[nn.Module], object],
    before: list[Slot],
    untied: list[list[Slot]],
) -> tuple[dict[str, Tensor], dict[str, View], Attributes, dict[int, View]]:
    """What `init` leaves: placeholders and their values by name, attributes, and live writes."""
    adopt(histories, before)
    attributes: Attributes = []
    with with_placeholders(histories, before), undone(model, attributes):
        untie(histories, untied)
        live = [s for s in before if not s.tensor.is_meta and s.get().is_meta]
        states = [histories.read(slot.get()).state for slot in live]
        with torch.no_grad(), recording(histories):
            init(model)
        after = {slot.name: slot.tensor for slot in slots(model)}
        _check_same_tensors(before, after)
        views = {s.name: histories.read(after[s.name]) for s in before if s.tensor.is_meta}
        written = {
            id(slot.tensor): view
            for slot, state in zip(live, states, strict=True)
            if slot.name in after and (view := histories.read(after[slot.name])).state is not state
        }
    fill_escaped_constants(histories, set())
    plain = [change for change in attributes if not [*leaves(change[2], Tensor)]]
    return after, views, plain, written


def _check_no_new_ties(groups: list[list[Slot]], after: dict[str, Tensor]) -> None:
    first_names: dict[int, str] = {}
    for name in (first.name for first, *_ in groups if first.kind == "parameter"):
        if (other := first_names.setdefault(id(after[name]), name)) != name:
            raise RecordingError(
                f"The model's init ties {name} to {other}, but it may only write values. "
                "Tie them before you shard and materialize the model."
            )


def _check_same_tensors(before: list[Slot], after: dict[str, Tensor]) -> None:
    old = {slot.name: slot.tensor for slot in before}
    changed = [name for name, tensor in after.items() if tensor.is_meta and name not in old]
    changed += [
        name
        for name, tensor in old.items()
        if tensor.is_meta and (name not in after or after[name].shape != tensor.shape)
    ]
    if changed:
        raise RecordingError(
            f"The model's init adds, removes or reshapes {', '.join(changed)}. It may only "
            "write values. Make such changes with shardinit.defer(edit, model)."
        )
