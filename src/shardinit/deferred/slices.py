"""Know a plain slice of a deferred tensor again when a `DTensor` declares it a shard.

Such a DTensor takes the recipe of the whole tensor, which is the same on all ranks. That is right
only if the slice is the very part that its placements give this rank.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardinit._torch import local_tensor, version
from shardinit.deferred.values import REPLACED, contents_of, is_shard_of, recipe_for
from shardinit.layout import (
    CopyRequest,
    StridedRegion,
    is_partial,
    is_window_held,
    split,
    translate,
)
from shardinit.recipe import Copy, Recipe, evaluate

WRONG_SLICE = "its local tensor is not the unchanged slice that its placements give this rank"
NOT_ZERO = "only zeros can be placed as Partial: use Shard or Replicate"


class Slice(NamedTuple):
    """Where a tensor was cut from."""

    whole: Recipe  # with the casts that the slice has been through
    window: tuple[range, ...] | None  # None if it skips or reorders elements


def find_slice(part: Tensor, whole: Tensor) -> Slice | None:
    """Return where `part` lies in `whole`, if it was only cut, copied and cast from it."""
    part_recipe, recipe = recipe_for(part), recipe_for(whole)
    if part_recipe is None or recipe is None or part.dim() != whole.dim() or not part.numel():
        return None
    state, region = part_recipe.view.state, part_recipe.view.region
    dtypes: list[torch.dtype] = []
    while state is not recipe.view.state:
        step = state.step
        if not isinstance(step, Copy) or step.source.region.shape != state.region.shape:
            return None
        if (source := _readdressed(region, state.region, step.source.region)) is None:
            return None
        dtypes.append(state.dtype)
        state, region = step.source.state, source
    everything = StridedRegion.contiguous(recipe.shape)
    found = _readdressed(region, recipe.view.region, everything)
    if found is None:
        return None
    for dtype in reversed(dtypes):
        recipe = recipe.cast(dtype)
    return Slice(recipe, _as_window(found, everything))


def recipe_of_shard(new: DTensor, old: Tensor, recipe: Recipe, uncut: Tensor | None) -> Recipe:
    """Return the recipe of a meta DTensor that replaces `old`, whose recipe is `recipe`.

    `uncut` is the larger tensor that `old` has replaced, if any.
    """
    local = local_tensor(new)
    if new.shape == old.shape and is_partial(new):
        is_zero = recipe.is_zero and _has_zeros(local) and not version(new)
        return recipe.cast(new.dtype) if is_zero else Recipe.lost(new, NOT_ZERO)
    if uncut is not None and new.shape == uncut.shape and not version(new):
        # FSDP2 cuts `old` further, and its local tensor is a new one, which is not deferred.
        return _whole_recipe(new, local if contents_of(local) else old, uncut)
    if not is_shard_of(new, old):
        return Recipe.lost(new, REPLACED)
    if not isinstance(old, DTensor) and find_slice(local, old):
        return _whole_recipe(new, local, old)
    return recipe.cast(new.dtype)


def is_alias(first: Tensor, second: Tensor) -> bool:
    """Return whether two plain tensors are the same elements of one storage."""
    is_shared = first.untyped_storage() is second.untyped_storage()
    return is_shared and StridedRegion.of(first) == StridedRegion.of(second)


def _whole_recipe(shard: DTensor, part: Tensor, whole: Tensor) -> Recipe:
    if not part.numel() and (recipe := recipe_for(whole)):  # more ranks than rows
        return recipe.cast(shard.dtype)
    found = find_slice(part, whole)
    if found is None or found.window is None or not is_window_held(shard, found.window):
        return Recipe.lost(shard, WRONG_SLICE)
    return found.whole.cast(shard.dtype)


def _as_window(part: StridedRegion, whole: StridedRegion) -> tuple[range, ...] | None:
    window = []
    for dim, (size, stride) in enumerate(zip(whole.shape, whole.strides, strict=True)):
        start, length = part.offset // stride % size, part.shape[dim]
        if start + length > size or (length > 1 and part.strides[dim] != stride):
            return None
        window.append(range(start, start + length))
    return tuple(window)


def _has_zeros(local: Tensor) -> bool:
    """Return whether `local` can be a term of zeros. `distribute_tensor` divides by the ranks."""
    recipe = recipe_for(local)
    if recipe is None or recipe.is_zero:
        return True
    traits = recipe.view.traits
    if traits.is_random or traits.is_saved or traits.has_unwritten:
        return False
    return not evaluate(recipe.view, 0).any()


def _readdressed(
    part: StridedRegion, region: StridedRegion, target: StridedRegion
) -> StridedRegion | None:
    """Return the elements of `target` that match `part` of `region`, if they are one region."""
    request = CopyRequest.of(part)
    if not region.is_nested or split(request, region)[1]:
        return None
    (out, source), *more = translate(request, region, target)
    return None if more or out != request.out else source
