"""Let a recording work on global shapes, and leave the model's own tensors as they are."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shardinit._torch import (
    buffer_dict,
    child_dict,
    is_strided,
    is_wrapper,
    no_function_modes,
    no_modes,
    parameter_dict,
    plain_like,
    undoing,
)
from shardinit.deferred.store import recipe_of
from shardinit.deferred.values import TWIN_ATTRIBUTE, contents_of, notice_writes
from shardinit.layout import SHARD_ATTRIBUTES, global_shape_of, is_plain_shard
from shardinit.model import Slot, describe_shards, own_slots, ties
from shardinit.recipe import Literal, Recipe, View
from shardinit.recording import Recording

Attributes = list[tuple[nn.Module | Tensor, str, Any]]
"""Plain attributes that were set, each with its owner, its name and its value."""

DELETED = object()
"""Among `Attributes`, the value of one that is to go."""


def set_attribute_(owner: object, name: str, value: object) -> None:
    """Carry out one of `Attributes`, past any `__setattr__` of the owner's class."""
    if value is DELETED:
        vars(owner).pop(name, None)
    else:
        object.__setattr__(owner, name, value)


class _InPlace(threading.local):
    """The modules that have placeholders now, with the originals by their placeholders' ids."""

    blocks: tuple[tuple[Iterable[nn.Module], dict[int, Tensor]], ...] = ()


_IN_PLACE = _InPlace()


def adopt(recording: Recording, found: Iterable[Slot]) -> None:
    """Start each plain meta tensor from its recipe, or from nothing if it has none."""
    with no_modes():
        plain = [slot for slot in found if slot.tensor.is_meta and not is_wrapper(slot.tensor)]
        for tied in ties(plain):
            tensor = tied[0].tensor
            if contents_of(tensor):
                notice_writes(tensor)
                recording.adopt(tensor)
            else:
                recipe = None if is_plain_shard(tensor) else recipe_of(tied)
                recording.adopt(tensor, recipe.view if recipe else None)


@contextlib.contextmanager
def with_placeholders(recording: Recording, found: Iterable[Slot]) -> Iterator[dict[int, Tensor]]:
    """Put a plain meta tensor in each slot, and yield the originals by their placeholders' ids."""
    originals: dict[int, Tensor] = {}
    alive, modules = [], dict[int, nn.Module]()
    outer = _IN_PLACE.blocks

    def undo() -> None:
        _IN_PLACE.blocks = outer
        restore(modules.values(), originals)

    with undoing(undo):
        _IN_PLACE.blocks = ((modules.values(), originals), *outer)
        for tied in ties(slot for slot in found if slot.kind != "attribute"):
            alive.append(_placeholder(recording, tied))
            originals[id(alive[-1])] = tied[0].tensor
            for slot in tied:
                modules[id(slot.module)] = slot.module
                slot.put(alive[-1])
        yield originals


def describe_own_shards(model: nn.Module) -> None:
    """Call `describe_shards` with the model's own tensors in place of any placeholders."""
    swapped: list[Slot] = []

    def put_back() -> None:
        for slot in reversed(swapped):
            slot.put(slot.tensor)

    with undoing(put_back):
        for modules, originals in _IN_PLACE.blocks:
            for module in [*modules, *model.modules()] if originals else ():
                for slot in [slot for slot in own_slots(module) if id(slot.tensor) in originals]:
                    swapped.append(slot)
                    slot.put(originals[id(slot.tensor)])
        describe_shards(model)


def untie(recording: Recording, groups: Iterable[list[Slot]]) -> None:
    """Leave each tensor in its first slot, and put an unwritten one in the others."""
    for first, *others in groups:
        for slot in others:
            if slot.kind != "attribute" and (slot.module, slot.path) != (first.module, first.path):
                slot.put(unwritten_like(recording, slot.tensor))


def restore(modules: Iterable[nn.Module], originals: dict[int, Tensor]) -> None:
    for module in modules:
        for slot in list(own_slots(module)):
            slot.put(originals.get(id(slot.tensor), slot.tensor))


def _placeholder(recording: Recording, tied: list[Slot]) -> Tensor:
    tensor = tied[0].tensor
    if is_lazy(tensor) or not is_strided(tensor):
        return tensor
    is_whole = not is_wrapper(tensor) and not is_plain_shard(tensor)
    if tensor.is_meta and is_whole:
        with no_function_modes():  # torch's own `.data`, which has a count of writes to itself
            return plain_like(tensor, tensor.data)
    placeholder = unwritten_like(recording, tensor)
    if tensor.is_meta:
        recipe = recipe_of(tied)
    elif not is_whole:
        recipe = Recipe.lost(tensor, f"reads {tied[0].name}, whose values are on other ranks")
    else:
        recipe = Recipe(View.of(Literal(tensor.detach()), tuple(tensor.shape), tensor.dtype))
    if recipe is not None:
        recording.adopt(placeholder, recipe.view)
    return placeholder


def unwritten_like(recording: Recording, tensor: Tensor) -> Tensor:
    placeholder = plain_like(tensor, recording.empty(global_shape_of(tensor), tensor.dtype))
    for name in (TWIN_ATTRIBUTE, *(SHARD_ATTRIBUTES if is_plain_shard(tensor) else ())):
        vars(placeholder).pop(name, None)
    return placeholder


@contextlib.contextmanager
def restore_module_state(model: nn.Module, changes: Attributes) -> Iterator[None]:
    """Restore every attribute, tensor and child afterwards, and list the attributes set."""
    before = [
        (
            module,
            [
                (of(module), dict(of(module).items()))
                for of in (vars, parameter_dict, buffer_dict, child_dict)
            ],
        )
        for module in model.modules()
    ]
    try:
        yield
    finally:
        for module, holders in before:
            changes += [(module, name, value) for name, value in _new_items(*holders[0])]
            for holder, contents in holders:
                if not isinstance(holder, dict):  # a scripted module's, whose keys are fixed
                    for name, value in contents.items():
                        if holder[name] is not value:
                            holder[name] = value
                elif len(holder) != len(contents) or _new_items(holder, contents):
                    holder.clear()
                    holder.update(contents)


def _new_items(now: dict[str, Any], before: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(k, value) for k, value in now.items() if k not in before or before[k] is not value]
