"""What a deferred tensor stands for. It is noted on the meta storage, which views and ties share.

A `DTensor` has no such storage, so it carries a *twin*: a plain meta tensor of its global shape.

A write that we have followed leaves the tensor's version at 0. Any other version therefore means
a write that we did not see, and the values are lost. Call all this under `no_subclass_functions`.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from shardinit._torch import has_own_data, is_meta, local_tensor, reset_versions, version
from shardinit.layout import StridedRegion
from shardinit.recipe import Copy, Recipe, View, Write
from shardinit.recording import VALUES_ATTRIBUTE, Recording

TWIN_ATTRIBUTE = "_shardinit_twin"
WRITTEN = "written to after defer"
REPLACED = "replaced after defer"
_META = torch.device("meta")


@dataclass(eq=False, slots=True)
class StorageContents:
    """The values that one meta storage stands for."""

    states: dict[torch.dtype, Write]  # equal bytes, for each dtype in which they are held
    on_cpu: bool = False  # the code asked for the CPU
    moved_from: Write | None = None  # the state that this was cut, cast or copied from
    is_filled: bool = False  # `materialize` has moved the model's tensor to real memory
    wholes: tuple[Tensor, ...] = ()  # the twins of the DTensors that keep their shard here

    @property
    def origin(self) -> Write:
        return self.moved_from or next(iter(self.states.values()))

    def state_for(self, tensor: Tensor) -> Write:
        """Return the state for a tensor on this storage. After `view(dtype)` the dtypes differ."""
        notice_writes(tensor)
        return self.states.get(tensor.dtype) or next(iter(self.states.values()))


def plain(tensor: Tensor) -> Tensor:
    """Return the twin of a deferred DTensor or wrapper, and any other tensor as it is."""
    twin: Tensor = vars(tensor).get(TWIN_ATTRIBUTE, tensor)
    return twin


def contents_of(tensor: Tensor) -> StorageContents | None:
    """Return the contents of the tensor's storage, or None unless it is deferred."""
    tensor = plain(tensor)
    if not is_meta(tensor) or not has_own_data(tensor):
        return None
    return contents_on(tensor.untyped_storage())


def contents_on(storage: UntypedStorage) -> StorageContents | None:
    return vars(storage).get(VALUES_ATTRIBUTE)


def recipe_for(tensor: Tensor) -> Recipe | None:
    """Return the values of `tensor` as it is now, or None unless it is deferred."""
    if (contents := contents_of(tensor)) is None:
        return None
    notice_writes(tensor)
    whole = plain(tensor)
    if whole is not tensor and whole.shape != tensor.shape:
        return Recipe.lost(tensor, REPLACED)
    state, region = contents.states.get(whole.dtype), StridedRegion.of(whole)
    if (region.last + 1) * whole.itemsize > whole.untyped_storage().nbytes() and region.numel:
        return Recipe.lost(tensor, "its storage was shrunk with resize_")
    if state is None or whole.is_conj() or whole.is_neg():
        view = Recording().view(whole)
    else:
        view = View(state, region)
    recipe = Recipe(view, contents.on_cpu)
    return recipe if whole is tensor else recipe.cast(tensor.dtype)


def notice_writes(tensor: Tensor) -> None:
    """Mark a deferred tensor as lost, if it was written to where we could not follow."""
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if version(tensor) or (local is not tensor and version(local)):
        lose(tensor, WRITTEN)
        reset_versions([tensor, local])


def lose(tensor: Tensor, reason: str) -> None:
    """Mark the values of `tensor` as lost. `materialize` will raise, and give `reason`."""
    set_state(plain(tensor), Write.nothing(tensor.dtype, reason))


def outdate(storages: Iterable[UntypedStorage]) -> None:
    """Lose the values that a recording has changed. `defer` then notes those of its modules."""
    for storage in storages:
        if contents := contents_on(storage):
            set_states(storage, {dtype: Write.nothing(dtype, WRITTEN) for dtype in contents.states})


def set_state(tensor: Tensor, state: Write) -> StorageContents:
    """Note new values for the storage of a plain meta tensor."""
    return set_states(tensor.untyped_storage(), {state.dtype: state})


def set_states(storage: UntypedStorage, states: dict[torch.dtype, Write]) -> StorageContents:
    if (contents := contents_on(storage)) is None:
        contents = vars(storage)[VALUES_ATTRIBUTE] = StorageContents(states)
    elif contents.states != states:
        contents.states, contents.moved_from = states, None
        for whole in contents.wholes:
            lose(whole, "its shard was written to after defer")
    return contents


def hold(tensor: Tensor, recipe: Recipe) -> StorageContents:
    """Give the values of `recipe` to a meta tensor that is alone on its storage, or a DTensor."""
    view = recipe.view
    if isinstance(tensor, DTensor):
        if TWIN_ATTRIBUTE not in vars(tensor):
            flat = torch.empty(max(view.region.last + 1, 0), dtype=view.dtype, device=_META)
            set_twin(tensor, view.region.view_of(flat))
        return hold(plain(tensor), recipe)
    region = StridedRegion.of(tensor)
    if tensor.is_conj() or tensor.is_neg():
        state = Write.nothing(tensor.dtype, REPLACED)
    elif (region, tensor.dtype) == (view.region, view.dtype):
        state = view.state
    else:
        if not region.is_nested:  # an expanded tensor that was pickled: copy the span it covers
            region = StridedRegion(region.offset, (region.last - region.offset + 1,), (1,))
            view = View(view.state, region._replace(offset=view.region.offset))
        state = Write(tensor.dtype, region, Copy(view), Write.nothing(tensor.dtype))
    contents = set_state(tensor, state)
    contents.on_cpu = recipe.on_cpu
    return contents


def set_twin(tensor: DTensor, twin: Tensor) -> None:
    """Make `twin` stand for `tensor`. A write to the local shard then loses the twin's values."""
    vars(tensor)[TWIN_ATTRIBUTE] = twin
    local = local_tensor(tensor)
    reset_versions([tensor, local])
    if not has_own_data(local):
        return
    if (contents := contents_of(local)) is None:
        contents = set_state(local, Write.nothing(local.dtype, "reads one rank's shard"))
    if all(whole.untyped_storage() is not twin.untyped_storage() for whole in contents.wholes):
        contents.wholes += (twin,)


def is_shard_of(new: DTensor, old: Tensor) -> bool:
    """Return whether `new`, which replaces the deferred `old`, has no values of its own."""
    source = contents_of(local_tensor(old) if isinstance(old, DTensor) else old)
    local = contents_of(local_tensor(new))
    is_other = source is not None and local is not None and local.origin is not source.origin
    return new.shape == old.shape and not is_other and not version(new)
