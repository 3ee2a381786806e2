"""What a module keeps until `materialize`, so that a shard gets the values of what it replaces."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import (
    checking_shards_while_alive,
    hear_of_tensors_while_alive,
    intercept_apply,
    no_function_modes,
    observe_slots,
    version,
    wrap_while_alive,
)
from shardinit.deferred.built import detach_record
from shardinit.deferred.errors import still_deferred
from shardinit.deferred.plain_shards import check_same_whole, global_recipe
from shardinit.deferred.raw_storages import STORAGE_WRITES
from shardinit.deferred.slices import is_alias, recipe_of_shard
from shardinit.deferred.ties import Tie, check_still_tied
from shardinit.deferred.values import REPLACED, contents_of, hold, is_shard_of, recipe_for
from shardinit.deferred.watching import Deferred, fill_companions, release, watch_all
from shardinit.layout import global_shape_of
from shardinit.model import (
    NAMES_ATTRIBUTE,
    RECIPES_ATTRIBUTE,
    UNREACHABLE_ATTRIBUTE,
    Slot,
    own_slots,
    registered_slots,
)
from shardinit.recipe import Recipe
from shardinit.recording import is_recording


class _Hooks:
    """Hooks for new tensors, writes to storages, and FSDP2. The last deferred module ends them."""

    alive: Callable[[], "_Hooks | None"] = staticmethod(lambda: None)

    def __init__(self) -> None:
        hear_of_tensors_while_alive(self, _on_registration)
        checking_shards_while_alive(self, _refuse_forward)
        for (owner, name), wrapper in STORAGE_WRITES.items():
            wrap_while_alive(self, owner, name, wrapper)
        _Hooks.alive = weakref.ref(self)


class _Whole:
    """A deferred tensor that a shard has replaced in some of its slots."""

    by_id: ClassVar["weakref.WeakValueDictionary[int, _Whole]"] = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.tie = tensor, Tie()
        self.by_id[id(tensor)] = self


class KeptTensors(dict[str, Tensor]):
    """The last deferred tensor in each of a module's slots."""

    __slots__ = ("emptied", "hooks", "uncut", "wholes")

    def __init__(self, tensors: Any = (), emptied: frozenset[str] = frozenset()) -> None:
        super().__init__(tensors)
        self.emptied = emptied  # the slots to which `to_empty` gave memory, and no values
        self.hooks = _Hooks.alive() or _Hooks()
        self.wholes: dict[str, _Whole] = {}
        self.uncut: dict[str, Tensor] = {}  # what was in each slot that now has a smaller tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptTensors, (dict(self), self.emptied)

    def __call__(self, path: str, old: Tensor | None, new: Tensor | None) -> None:
        """Follow the setting of a slot."""
        if not isinstance(new, Tensor) or is_recording():
            return
        if path in self.emptied and new is not old:
            self.emptied -= {path}
        old = self.get(path) if old is None else old
        with no_function_modes():
            if not isinstance(new, DTensor) and new is not old:
                self._follow_cut(path, old, new)
            if not new.is_meta:
                self.pop(path, None)
                return
            self[path] = new
            if isinstance(new, DTensor) and old is not None and old is not new:
                self._follow_sharding(path, old, new)
                check_same_whole(old, new)
            if contents_of(new):
                watch_all([new])

    def whole(self, path: str, tensor: Tensor) -> _Whole:
        self.wholes[path] = _Whole.by_id.get(id(tensor)) or _Whole(tensor)
        return self.wholes[path]

    def _follow_cut(self, path: str, old: Tensor | None, new: Tensor) -> None:
        """Remember the whole tensor, if the plain `new` may be on its way to be a shard of it."""
        whole, uncut = self.wholes.pop(path, None), self.uncut.pop(path, old)
        if old is None or uncut is None or isinstance(old, DTensor):
            return
        if not contents_of(old) or not contents_of(new):
            return
        if new.numel() < uncut.numel():
            self.uncut[path] = uncut
        if new.numel() < old.numel() or is_alias(new, old):  # a copy is meant to untie
            self.wholes[path] = whole = whole or self.whole(path, old)
            whole.tie.is_parted = True

    def _follow_sharding(self, path: str, old: Tensor, new: DTensor) -> None:
        uncut = self.uncut.pop(path, None)
        if (recipe := recipe_for(old)) is None:
            return
        if not contents_of(new):
            hold(new, recipe_of_shard(new, old, recipe, uncut))
        elif isinstance(old, DTensor):
            self.wholes.pop(path, None)
        whole = self.wholes.get(path)
        if not isinstance(old, DTensor) and (whole is None or whole.tensor.shape != new.shape):
            self.whole(path, old)


def recipes_on(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's deferred tensors, by path."""
    kept: dict[str, Tensor] = vars(module).get(RECIPES_ATTRIBUTE, {})
    return kept


def recipe_of(tied: Iterable[Slot]) -> Recipe | None:
    """Return the global recipe of the tensor in these slots, or None if `defer` never saw them."""
    lost = None
    with no_function_modes():
        for slot in tied:
            if recipe := recipe_for(slot.tensor):
                return global_recipe(slot.tensor, recipe)
            kept = recipes_on(slot.module)
            if isinstance(kept, KeptTensors) and slot.path in kept:
                kept(slot.path, None, slot.tensor)  # it may have come in unobserved
                lost = recipe_for(slot.tensor) or Recipe.lost(slot.tensor, REPLACED)
    return lost


def tensor_before_sharding(slot: Slot) -> Tensor | None:
    """Return the deferred tensor that a shard has replaced in this slot, if any."""
    kept = recipes_on(slot.module)
    whole = kept.wholes.get(slot.path) if isinstance(kept, KeptTensors) else None
    return whole.tensor if whole and isinstance(slot.tensor, DTensor) else None


def was_emptied(slot: Slot) -> bool:
    """Return whether `to_empty` gave the tensor memory that nothing has written since."""
    kept = recipes_on(slot.module)
    return isinstance(kept, KeptTensors) and slot.path in kept.emptied and not version(slot.tensor)


def keep(module: nn.Module, path: str, tensor: Tensor) -> None:
    attributes = vars(module)
    if (kept := attributes.get(RECIPES_ATTRIBUTE)) is None:
        kept = attributes[RECIPES_ATTRIBUTE] = KeptTensors()
        observe_slots(module, kept)
        intercept_apply(module, _follow_conversion)
    kept[path] = tensor


def forget(modules: Iterable[nn.Module]) -> None:
    """Leave no trace on modules whose tensors now have values, nor on those tensors."""
    for module in modules:
        attributes = vars(module)
        detach_record(module)
        attributes.pop(NAMES_ATTRIBUTE, None)
        attributes.pop(UNREACHABLE_ATTRIBUTE, None)
        if (kept := attributes.pop(RECIPES_ATTRIBUTE, None)) is not None:
            observe_slots(module, None)
            intercept_apply(module, None)
            with no_function_modes():
                for tensor in kept.values():
                    if not tensor.is_meta:
                        release(tensor)
    fill_companions()


def check_ties(model: nn.Module) -> None:
    """Raise for tied parameters that sharding has parted."""
    if _Whole.by_id:
        found = (
            (slot, kept.wholes.get(slot.path) or _Whole.by_id.get(id(slot.tensor)))
            for slot in registered_slots(model)
            if isinstance(kept := recipes_on(slot.module), KeptTensors)
        )
        check_still_tied(
            (slot, whole.tie)
            for slot, whole in found
            # A resized tensor is a new one.
            if whole and global_shape_of(whole.tensor) == global_shape_of(slot.tensor)
        )


def _on_registration(module: nn.Module, path: str, tensor: Tensor | None) -> Tensor | None:
    """Notice a deferred tensor that goes to another module, and rejoin the shards of a tie."""
    if tensor is None or is_recording():
        return None
    with no_function_modes():
        if contents_of(tensor):
            keep(module, path, tensor)
        elif isinstance(tensor, DTensor) and isinstance(kept := recipes_on(module), KeptTensors):
            old = kept.get(path)
            is_whole = old is not None and not isinstance(old, DTensor) and contents_of(old)
            if old is not None and is_whole and tensor.is_meta and is_shard_of(tensor, old):
                return (kept.wholes.get(path) or kept.whole(path, old)).tie.rejoined(old, tensor)
    return None


def _refuse_forward(shard: Tensor) -> None:
    """Raise for a deferred shard, for which FSDP2's own error would advise `to_empty`."""
    if isinstance(shard, Deferred):
        raise still_deferred("forward")


def _follow_conversion(module: nn.Module, convert: Callable[[], Any]) -> Any:
    """Note the tensors that `to_empty` takes off the meta device."""
    kept = recipes_on(module)
    with no_function_modes():
        before = {s.path for s in own_slots(module) if s.tensor.is_meta and s.path in kept}
    try:
        return convert()
    finally:
        if isinstance(kept, KeptTensors) and not is_recording():
            for slot in own_slots(module):
                if slot.path in before and not slot.tensor.is_meta:
                    kept[slot.path] = slot.tensor
                    kept.emptied |= {slot.path}
