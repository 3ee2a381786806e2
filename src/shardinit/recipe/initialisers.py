"""Record code that fills tensors which already exist: one initialiser, or a model's `init`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardinit.errors import RecordingError
from shardinit.recipe.histories import Histories
from shardinit.recipe.holes import holes
from shardinit.recipe.ledger import EarlierRecordings
from shardinit.recipe.naming import name_draws
from shardinit.recipe.operators import leaves
from shardinit.recipe.recipe import Recipe, check_written
from shardinit.recipe.recording import fill_strays, recording
from shardinit.recipe.slots import Slot, slots, ties
from shardinit.recipe.stand_ins import adopt, standing_in, untie
from shardinit.recipe.steps import View

_REGISTRIES = ("_parameters", "_buffers", "_modules")

Attributes = list[tuple[nn.Module | Tensor, str, Any]]
"""The plain values that `init` set, now undone."""


class Recorded(NamedTuple):
    recipes: dict[int, Recipe]  # by the id of each meta tensor
    attributes: Attributes


def record_initialiser(
    function: Callable[[Tensor], object], shape: Sequence[int], dtype: torch.dtype, name: str
) -> Recipe:
    """The recipe of a tensor that `function` fills in place. Its first draw is called `name`."""
    histories = Histories(EarlierRecordings())
    tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
    histories.start(tensor)
    try:
        with torch.no_grad(), recording(histories):
            function(tensor)
    finally:
        fill_strays(histories, {tensor.untyped_storage()})
    recipe = Recipe(histories.read(tensor))
    if (recipe.shape, recipe.dtype) != (tuple(shape), dtype):
        raise RecordingError(f"The initialiser of {name} must not change its shape or dtype.")
    name_draws([(name, recipe.view)])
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
        after, views, attributes = _run_init(model, init, before, untied)
        # Keep a tie that `init` does not make again, or that it needs to reach the tensor at all.
        remade = [
            tied
            for tied in untied
            if all(after[slot.name] is after[tied[0].name] for slot in tied)
            and not holes(views[tied[0].name])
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
    recipes = {id(s.tensor): Recipe(views[s.name]).cast(s.tensor.dtype) for s, *_ in groups}
    return Recorded(recipes, attributes)


def _run_init(
    model: nn.Module,
    init: Callable[[nn.Module], object],
    before: list[Slot],
    untied: list[list[Slot]],
) -> tuple[dict[str, Tensor], dict[str, View], Attributes]:
    """The stand-ins that `init` leaves and their values, by name, and the attributes it set."""
    histories = Histories(EarlierRecordings())
    adopt(histories, before)
    attributes: Attributes = []
    with standing_in(histories, before), _undone(model, attributes):
        untie(histories, untied)
        with torch.no_grad(), recording(histories):
            init(model)
        after = {slot.name: slot.tensor for slot in slots(model)}
        _check_same_tensors(before, after)
        views = {s.name: histories.read(after[s.name]) for s in before if s.tensor.is_meta}
    fill_strays(histories, set())
    return after, views, attributes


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


@contextlib.contextmanager
def _undone(model: nn.Module, changes: Attributes) -> Iterator[None]:
    """Put every attribute back afterwards, and list the plain values that were set."""
    saved = [
        (module, dict(vars(module)), [dict(vars(module)[name]) for name in _REGISTRIES])
        for module in model.modules()
    ]
    try:
        yield
    finally:
        for module, attributes, registries in saved:
            changes += [
                (module, name, value)
                for name, value in vars(module).items()
                if (name not in attributes or attributes[name] is not value)
                and not any(True for _ in leaves(value, Tensor))
            ]
            pairs = zip((attributes[name] for name in _REGISTRIES), registries, strict=True)
            for holder, contents in [(vars(module), attributes), *pairs]:
                holder.clear()
                holder.update(contents)
