"""Fill wrapper subclasses, such as torchao's weights, through their inner tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import (
    WrapperSpec,
    fsdp_shards,
    is_meta,
    is_wrapper,
    local_tensor,
    no_modes,
    placed_like,
    sole_inner,
    take_apart,
)
from shardinit.errors import RecordingError
from shardinit.layout import kind_of, local_tensors, splits_by_dim
from shardinit.materializing.allocation import Allocation
from shardinit.materializing.targets import ChosenRecipe
from shardinit.model import ModelTensor
from shardinit.recipe import Recipe, View, Wrapped
from shardinit.recording import Recording, current_recording, view_of


@dataclass(frozen=True)
class Unwrapped:
    """This rank's part of a wrapper, with a plain target for each inner tensor."""

    spec: WrapperSpec
    inner: Mapping[str, "tuple[ModelTensor, ChosenRecipe] | Unwrapped"]

    def sources(self) -> Iterator[tuple[ModelTensor, ChosenRecipe]]:
        for part in self.inner.values():
            yield from part.sources() if isinstance(part, Unwrapped) else [part]

    def build(self, allocations: Mapping[ModelTensor, Allocation]) -> Tensor:
        return self.spec.build(
            {
                name: part.build(allocations)
                if isinstance(part, Unwrapped)
                else local_tensors(allocations[part[0]].values)[0]
                for name, part in self.inner.items()
            }
        )


def unwrap(target: ModelTensor, source: ChosenRecipe) -> Unwrapped | None:
    """Return how to fill `target`, or None unless its local tensor is a wrapper."""
    tensor = target.tensor
    local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
    if not is_wrapper(local) or kind_of(local):
        return None
    parts, view = take_apart(local), source.recipe.view
    if parts and (inner := sole_inner(local)) is not None:
        inner = placed_like(tensor, inner) if isinstance(tensor, DTensor) else inner
        return Unwrapped(parts[0], dict.fromkeys(parts[1], (_target(target, inner), source)))
    if not isinstance(view.state.step, Wrapped):
        raise RecordingError(
            f"{target.name} is a {type(local).__name__}, which cannot take plain values from "
            "checkpoint=, rules=, init= or an edit. Inside defer, give the plain model its "
            "values first, as with shardinit.load, and convert it last."
        )
    with Recording().active():
        return _unwrapped(target, source, _cut(_rebuilt(view), tensor, target.name))


def wrap(
    model: nn.Module,
    unwrapped: Mapping[ModelTensor, Unwrapped],
    allocations: dict[ModelTensor, Allocation],
) -> None:
    """Replace the allocations of inner tensors with those of their wrappers."""
    shards = fsdp_shards(model) if unwrapped else {}
    for target, parts in unwrapped.items():
        tensor, local = target.tensor, parts.build(allocations)
        nbytes = sum(allocations.pop(inner).local_bytes for inner, _ in parts.sources())
        padded = None
        if is_meta(tensor) and (shard := shards.get(id(tensor))):
            local = local.cpu() if shard.is_offloaded else local
            padded = shard, local.view(-1)  # FSDP2 pads an uneven one by the class's own ops
        values = placed_like(tensor, local) if isinstance(tensor, DTensor) else local
        allocations[target] = Allocation(target, values, nbytes, padded, is_meta(tensor))


def _target(outer: ModelTensor, inner: Tensor) -> ModelTensor:
    return ModelTensor((outer.slots[0]._replace(tensor=inner),))


def _rebuilt(view: View) -> Tensor:
    if isinstance(step := view.state.step, Wrapped):
        return step.spec.build({name: _rebuilt(inner) for name, inner in step.inner.items()})
    return current_recording().tensor(view)


def _cut(whole: Tensor, like: Tensor, name: str) -> Tensor:
    """Return this rank's shard, cut by the class's own ops, which know its inner layout."""
    if not isinstance(like, DTensor):
        return whole
    with no_modes():
        splits = splits_by_dim(like, like.device_mesh.get_coordinate() or ())
    for dim, dim_splits in splits.items():
        for split in dim_splits:
            if split.stripes > 1:
                raise RecordingError(f"{name} is a {type(whole).__name__}, and cannot be strided.")
            rest = torch.chunk(whole, split.parts, dim)[split.index :]
            whole = rest[0] if rest else whole.narrow(dim, 0, 0)
    return whole


def _unwrapped(target: ModelTensor, source: ChosenRecipe, wrapper: Tensor) -> Unwrapped:
    parts = take_apart(wrapper)
    assert parts is not None
    inner: dict[str, tuple[ModelTensor, ChosenRecipe] | Unwrapped] = {}
    for name, tensor in parts[1].items():
        if is_wrapper(tensor):
            inner[name] = _unwrapped(target, source, tensor)
            continue
        recipe = Recipe(view_of(tensor))
        with no_modes():
            alone = torch.empty(recipe.shape, dtype=recipe.dtype, device="meta")
        inner[name] = _target(target, alone), source._replace(recipe=recipe)
    return Unwrapped(parts[0], inner)
