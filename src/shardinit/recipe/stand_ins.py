"""Let a recording work on global shapes, and leave the model's own tensors as they are."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shardinit.recipe.histories import Histories
from shardinit.recipe.ledger import recipe_of
from shardinit.recipe.recipe import Recipe
from shardinit.recipe.slots import Slot, registered_slots, ties
from shardinit.recipe.steps import Literal, View
from shardinit.recipe.torch_internals import alike, is_wrapper
from shardinit.recipe.watch import own_data


def adopt(histories: Histories, found: Iterable[Slot]) -> None:
    """Start each plain meta tensor from its recipe, or from nothing if it has none."""
    plain = [slot for slot in found if slot.tensor.is_meta and not is_wrapper(slot.tensor)]
    recipes = [(tied[0].tensor, recipe_of(tied)) for tied in ties(plain)]
    for tensor, _ in recipes:
        histories.start(tensor)
        histories.adopted.add(tensor.untyped_storage())
    for tensor, recipe in recipes:
        if recipe is not None:
            histories.adopt(tensor, recipe.view)


@contextlib.contextmanager
def standing_in(histories: Histories, found: Iterable[Slot]) -> Iterator[dict[int, Tensor]]:
    """Put a plain meta tensor in each slot, and yield the originals by their stand-ins' ids."""
    originals, alive, modules = {}, [], {}
    for tied in ties(slot for slot in found if slot.kind != "attribute"):
        alive.append(_stand_in(histories, tied))
        originals[id(alive[-1])] = tied[0].tensor
        for slot in tied:
            modules[id(slot.module)] = slot.module
            _put(slot, alive[-1])
    try:
        yield originals
    finally:
        restore(modules.values(), originals)


def untie(histories: Histories, groups: Iterable[list[Slot]]) -> None:
    """Leave each tensor in its first slot, and put an unwritten one in the others."""
    for first, *others in groups:
        for slot in others:
            if slot.kind != "attribute" and (slot.module, slot.path) != (first.module, first.path):
                _put(slot, _unwritten(histories, slot.tensor))


def restore(modules: Iterable[nn.Module], originals: dict[int, Tensor]) -> None:
    for module in modules:
        for slot in list(registered_slots(module)):
            _put(slot, originals.get(id(slot.tensor), slot.tensor))


def _stand_in(histories: Histories, tied: list[Slot]) -> Tensor:
    tensor = tied[0].tensor
    if is_lazy(tensor) or tensor.layout != torch.strided or tensor.is_quantized:
        return tensor
    if tensor.is_meta and not is_wrapper(tensor):
        return alike(tensor, own_data(tensor))
    twin = _unwritten(histories, tensor)
    if tensor.is_meta:
        recipe = recipe_of(tied)
    elif is_wrapper(tensor):
        recipe = Recipe.lost(tensor, f"reads {tied[0].name}, whose values are on other ranks")
    else:
        recipe = Recipe(View.of(Literal(tensor.detach()), tuple(tensor.shape), tensor.dtype))
    if recipe is not None:
        histories.adopt(twin, recipe.view)
    return twin


def _unwritten(histories: Histories, tensor: Tensor) -> Tensor:
    twin = alike(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    histories.start(twin)
    return twin


def _put(slot: Slot, tensor: Tensor) -> None:
    holder = slot.module._parameters if slot.kind == "parameter" else slot.module._buffers
    holder[slot.path] = tensor  # type: ignore[assignment]
