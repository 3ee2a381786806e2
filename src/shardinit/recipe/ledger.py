"""Recipes between `defer` and `materialize`: kept on the owning module, and never stale.

A module's ledger has an entry for each of its meta tensors. It outlives `fully_shard`, `deepcopy`
and pickling. It follows casts and new ties, and marks a recipe as lost after any other change.
"""

import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, UntypedStorage, nn

from shardinit.init.keys import keys_are_deferred
from shardinit.layout import is_distributed
from shardinit.recipe.boxes import Place
from shardinit.recipe.recipe import Recipe
from shardinit.recipe.slots import HIDDEN, LEDGER, Slot, registered_slots
from shardinit.recipe.steps import View
from shardinit.recipe.torch_internals import version
from shardinit.recipe.watch import watch


class Entry:
    """A recipe, and the tensor as it was when the recipe was right for it.

    A new `DTensor` may be the old tensor sharded, or another module's in a new tie. Its entry
    `is_guess`, and gives way to that module's.
    """

    def __init__(self, recipe: Recipe, tensor: Tensor, is_guess: bool = False) -> None:
        self.tensor, self.is_guess = tensor, is_guess
        self.renew(recipe)
        _ENTRIES[id(tensor)] = self
        with _LOCK:
            if not _WATCH:
                _WATCH.append(watch(_on_assignment, _is_watched))

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.recipe_of(self.tensor), self.tensor, self.is_guess)

    def renew(self, recipe: Recipe) -> None:
        self.recipe, self._version = recipe, version(self.tensor)
        self.storage, self._place = _storage(self.tensor), Place.of(self.tensor)

    def recipe_of(self, tensor: Tensor) -> Recipe:
        """The recipe of `tensor`, which is now where this entry's tensor was."""
        mine, is_new = self.tensor, tensor is not self.tensor
        if version(mine) != self._version or (is_new and version(tensor)):
            return Recipe.lost(tensor, "written to after defer")
        # `.data = ` with another dtype is how libraries cast a single parameter.
        has_moved = _storage(mine) is not self.storage or Place.of(mine) != self._place
        if (
            tuple(tensor.shape) != self.recipe.shape
            or (has_moved and mine.dtype == self.recipe.dtype)
            or (is_new and not is_distributed(tensor))
        ):
            return Recipe.lost(tensor, "replaced after defer")
        return self.recipe.cast(mine.dtype).cast(tensor.dtype)


Ledger = dict[str, Entry | None]  # None: `to_empty` gave the tensor memory, and no values

_ENTRIES: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
_WATCH: list[ExitStack] = []  # one item while there are entries
_LOCK = threading.Lock()


def ledger_of(module: nn.Module) -> Ledger:
    ledger: Ledger = vars(module).get(LEDGER, {})
    return ledger


def recipe_of(tied: Iterable[Slot]) -> Recipe | None:
    """The recipe of the one tensor in these slots, or None if `defer` never saw them."""
    found = [
        (entry.is_guess, entry.recipe_of(slot.tensor))
        for slot in tied
        if (entry := ledger_of(slot.module).get(slot.path))
    ]
    best = min(found, key=lambda item: (item[0], item[1].view.traits.has_holes), default=None)
    return None if best is None else best[1]


def was_emptied(slot: Slot) -> bool:
    """Whether `to_empty` took the tensor off the meta device, and nothing has written it since."""
    return ledger_of(slot.module).get(slot.path, False) is None and not version(slot.tensor)


def enter(module: nn.Module, path: str, entry: Entry | None) -> None:
    if LEDGER not in vars(module):
        vars(module).update({LEDGER: {}, "_apply": functools.partial(_apply, module)})
    ledger_of(module)[path] = entry


def forget(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module).pop(HIDDEN, None)
        if vars(module).pop(LEDGER, None) is not None:
            del vars(module)["_apply"]
    with _LOCK:
        if _WATCH and not _ENTRIES:
            _WATCH.pop().close()


def outdate(storages: set[UntypedStorage]) -> None:
    """Drop the recipes on storages that a recording wrote to. It renews those that it was given."""
    for entry in list(_ENTRIES.values()) if storages else ():
        if entry.storage in storages:
            entry.recipe = Recipe.lost(entry.tensor, "written to after defer")


class EarlierRecordings:
    """Finds deferred tensors by storage, for a constructor that reaches them through a closure."""

    @functools.cached_property
    def _by_storage(self) -> dict[UntypedStorage | None, list[Entry]]:
        found: dict[UntypedStorage | None, list[Entry]] = {}
        for entry in list(_ENTRIES.values()):
            found.setdefault(_storage(entry.tensor), []).append(entry)
        return found

    def __call__(self, storage: UntypedStorage) -> Iterator[tuple[Tensor, View]]:
        for entry in self._by_storage.get(storage, ()):
            yield entry.tensor, entry.recipe_of(entry.tensor).view


def _storage(tensor: Tensor) -> UntypedStorage | None:
    return None if is_distributed(tensor) else tensor.untyped_storage()


def _is_watched(tensor: Tensor) -> bool:
    """FSDP2 puts its DTensors in place unseen, so any meta one may stand for a deferred tensor."""
    could_be = id(tensor) in _ENTRIES or is_distributed(tensor)
    return could_be and tensor.is_meta and not keys_are_deferred()


def _on_assignment(module: nn.Module, path: str, tensor: Tensor | None) -> None:
    """Torch calls this as any module is given a parameter or buffer. Sharding would hide it."""
    is_meta = tensor is not None and tensor.is_meta
    if (not is_meta and LEDGER not in module.__dict__) or keys_are_deferred():
        return
    old = ledger_of(module).pop(path, None)
    if tensor is None or not is_meta:
        return
    if id(tensor) in _ENTRIES:
        enter(module, path, _ENTRIES[id(tensor)])
    elif old is not None:
        enter(module, path, Entry(old.recipe_of(tensor), tensor, is_guess=True))


def _apply(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `Module._apply`, through which `to`, `half` and `to_empty` all go."""
    ledger = {} if keys_are_deferred() else ledger_of(module)
    before = {
        slot.path: (entry, entry.recipe_of(slot.tensor))
        for slot in registered_slots(module)
        if slot.tensor.is_meta and (entry := ledger.get(slot.path))
    }
    try:
        return type(module)._apply(module, *args, **kwargs)
    finally:
        for _, _, path, _, tensor in registered_slots(module):
            if path in before:
                entry, recipe = before[path]
                if not tensor.is_meta:
                    ledger[path] = None
                elif tensor is entry.tensor:
                    entry.renew(recipe.cast(tensor.dtype))
                else:
                    ledger[path] = Entry(recipe.cast(tensor.dtype), tensor, entry.is_guess)
