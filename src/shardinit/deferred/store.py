"""Keep recipes on modules between `defer` and `materialize`, and notice when one goes stale.

A module keeps a recipe for each of its meta tensors, through `fully_shard`, `deepcopy` and
pickling. The recipe follows casts and new ties, and is marked as lost after any other change.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, UntypedStorage, nn

from shardinit._torch import intercept_apply, version, watch_edits
from shardinit.deferred.renumbering import NAMES_ATTRIBUTE
from shardinit.layout import StridedRegion, is_distributed
from shardinit.model import RECIPES_ATTRIBUTE, UNREACHABLE_ATTRIBUTE, Slot, own_slots
from shardinit.recipe import Recipe, View
from shardinit.recording import is_recording


class KeptRecipe:
    """A recipe, and the tensor as it was when the recipe was right for it.

    When a `DTensor` takes a tensor's slot, we cannot tell a new shard from a new tie. We assume a
    shard and set `is_guess`, so that another module's recipe for that tensor wins.
    """

    def __init__(self, recipe: Recipe, tensor: Tensor, is_guess: bool = False) -> None:
        self.tensor, self.is_guess = tensor, is_guess
        self.renew(recipe)
        _BY_TENSOR_ID[id(tensor)] = self
        with _LOCK:
            if not _WATCH:
                _WATCH.append(watch_edits(_on_assignment, _is_watched))

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptRecipe, (self.recipe_of(self.tensor), self.tensor, self.is_guess)

    def renew(self, recipe: Recipe) -> None:
        self.recipe, self._version = recipe, version(self.tensor)
        self.storage, self._region = _storage(self.tensor), StridedRegion.of(self.tensor)

    def recipe_of(self, tensor: Tensor) -> Recipe:
        """The recipe of `tensor`, which is now where `self.tensor` was."""
        mine, is_new = self.tensor, tensor is not self.tensor
        if version(mine) != self._version or (is_new and version(tensor)):
            return Recipe.lost(tensor, "written to after defer")
        # `.data = ` with another dtype is how libraries cast a single parameter.
        has_moved = _storage(mine) is not self.storage or StridedRegion.of(mine) != self._region
        if (
            tuple(tensor.shape) != self.recipe.shape
            or (has_moved and mine.dtype == self.recipe.dtype)
            or (is_new and not is_distributed(tensor))
        ):
            return Recipe.lost(tensor, "replaced after defer")
        return self.recipe.cast(mine.dtype).cast(tensor.dtype)


KeptRecipes = dict[str, KeptRecipe | None]  # None: `to_empty` gave the tensor memory, and no values

_BY_TENSOR_ID: weakref.WeakValueDictionary[int, KeptRecipe] = weakref.WeakValueDictionary()
_WATCH: list[ExitStack] = []  # one item while any recipe is kept
_LOCK = threading.Lock()


def recipes_on(module: nn.Module) -> KeptRecipes:
    recipes: KeptRecipes = vars(module).get(RECIPES_ATTRIBUTE, {})
    return recipes


def recipe_of(tied: Iterable[Slot]) -> Recipe | None:
    """The recipe of the one tensor in these slots, or None if `defer` never saw them."""
    found = [
        (kept.is_guess, kept.recipe_of(slot.tensor))
        for slot in tied
        if (kept := recipes_on(slot.module).get(slot.path))
    ]
    best = min(found, key=lambda item: (item[0], item[1].view.traits.has_unwritten), default=None)
    return None if best is None else best[1]


def was_emptied(slot: Slot) -> bool:
    """Whether `to_empty` took the tensor off the meta device, and nothing has written it since."""
    return recipes_on(slot.module).get(slot.path, False) is None and not version(slot.tensor)


def keep(module: nn.Module, path: str, kept: KeptRecipe | None) -> None:
    if RECIPES_ATTRIBUTE not in vars(module):
        vars(module)[RECIPES_ATTRIBUTE] = {}
        intercept_apply(module, _follow_conversion)
    recipes_on(module)[path] = kept


def forget(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        vars(module).pop(NAMES_ATTRIBUTE, None)
        vars(module).pop(UNREACHABLE_ATTRIBUTE, None)
        if vars(module).pop(RECIPES_ATTRIBUTE, None) is not None:
            intercept_apply(module, None)
    with _LOCK:
        if _WATCH and not _BY_TENSOR_ID:
            _WATCH.pop().close()


def outdate(storages: set[UntypedStorage]) -> None:
    """Mark the recipes on `storages` as lost. `defer` then keeps new ones for its own modules."""
    for kept in list(_BY_TENSOR_ID.values()) if storages else ():
        if kept.storage in storages:
            kept.recipe = Recipe.lost(kept.tensor, "written to after defer")


class EarlierRecordings:
    """Finds deferred tensors by storage, for a constructor that reaches them through a closure."""

    @functools.cached_property
    def _by_storage(self) -> dict[UntypedStorage | None, list[KeptRecipe]]:
        found: dict[UntypedStorage | None, list[KeptRecipe]] = {}
        for kept in list(_BY_TENSOR_ID.values()):
            found.setdefault(_storage(kept.tensor), []).append(kept)
        return found

    def __call__(self, storage: UntypedStorage) -> Iterator[tuple[Tensor, View]]:
        for kept in self._by_storage.get(storage, ()):
            yield kept.tensor, kept.recipe_of(kept.tensor).view


def _storage(tensor: Tensor) -> UntypedStorage | None:
    return None if is_distributed(tensor) else tensor.untyped_storage()


def _is_watched(tensor: Tensor) -> bool:
    """FSDP2 assigns its DTensors without hooks, so any meta DTensor may be a deferred tensor."""
    could_be = id(tensor) in _BY_TENSOR_ID or is_distributed(tensor)
    return could_be and tensor.is_meta and not is_recording()


def _on_assignment(module: nn.Module, path: str, tensor: Tensor | None) -> None:
    """Follow the assignment of a parameter or buffer now. Once sharded, it could not be seen."""
    is_meta = tensor is not None and tensor.is_meta
    if (not is_meta and RECIPES_ATTRIBUTE not in module.__dict__) or is_recording():
        return
    old = recipes_on(module).pop(path, None)
    if tensor is None or not is_meta:
        return
    if id(tensor) in _BY_TENSOR_ID:
        keep(module, path, _BY_TENSOR_ID[id(tensor)])
    elif old is not None:
        keep(module, path, KeptRecipe(old.recipe_of(tensor), tensor, is_guess=True))


def _follow_conversion(module: nn.Module, convert: Callable[[], Any]) -> Any:
    """Carry the module's recipes through `to`, `half` or `to_empty`."""
    recipes = {} if is_recording() else recipes_on(module)
    before = {
        slot.path: (kept, kept.recipe_of(slot.tensor))
        for slot in own_slots(module)
        if slot.tensor.is_meta and (kept := recipes.get(slot.path))
    }
    try:
        return convert()
    finally:
        for _, _, path, _, tensor in own_slots(module):
            if path in before:
                kept, recipe = before[path]
                if not tensor.is_meta:
                    recipes[path] = None
                elif tensor is kept.tensor:
                    kept.renew(recipe.cast(tensor.dtype))
                else:
                    recipes[path] = KeptRecipe(recipe.cast(tensor.dtype), tensor, kept.is_guess)
