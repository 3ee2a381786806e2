"""Buffers and attributes that a constructor took from a weight, such as `self.weight.t()`.

A view of a weight becomes a view of the materialised weight. What was computed from one has no
graph to go back through, so a backward pass that reaches it raises.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from shardinit._torch import (
    base_of,
    is_meta,
    is_view_without_grad,
    is_wrapper,
    recomputed_attributes,
    take_history_,
    viewed_tensor,
)
from shardinit.deferred.store import tensor_before_sharding
from shardinit.deferred.values import contents_of, recipe_for
from shardinit.errors import RecordingError
from shardinit.layout import StridedRegion
from shardinit.messages import listed
from shardinit.model import ModelTensor, slots, ties
from shardinit.recipe import Recipe


@dataclass(frozen=True)
class WeightLinks:
    views: dict[str, tuple[str, StridedRegion]]  # each with its weight, and its region in that
    computed: list[str]

    def restore(self, model: nn.Module) -> None:
        """Give these tensors their place in autograd, once the model has its values."""
        if not self.views and not self.computed:
            return
        tensors = {slot.name: slot.tensor for slot in slots(model)}
        with torch.enable_grad():
            for name, (weight_name, region) in self.views.items():
                weight = tensors[weight_name]
                offset = weight.storage_offset() + region.offset
                take_history_(
                    tensors[name], weight.as_strided(region.shape, region.strides, offset)
                )
            for name in self.computed:
                anchor = torch.empty(0, requires_grad=True)
                guarded = _NoGraph.apply(anchor, tensors[name], name)  # type: ignore[no-untyped-call]
                take_history_(tensors[name], guarded)


def weight_links(model: nn.Module, recipes: Mapping[ModelTensor, Recipe]) -> WeightLinks:
    """Find the tensors that autograd ties to weights. Raise if sharding has parted a view."""
    deferred = [target for target in recipes if is_meta(target.tensor)]
    _check_shared_memory(deferred, recipes)
    tracked = [
        target
        for target in deferred
        if not isinstance(target.tensor, nn.Parameter)
        # A weight that is frozen now may be thawed later.
        and (target.tensor.requires_grad or isinstance(base_of(target.tensor), nn.Parameter))
        and not is_wrapper(target.tensor)
        and not _is_recomputed(target)
    ]
    links = WeightLinks({}, [])
    everything = map(ModelTensor, ties(slots(model))) if tracked else ()
    weights = {id(_unsharded(weight)): weight for weight in everything}

    def trains(leaf: Tensor) -> bool:
        if (weight := weights.get(id(leaf))) is not None:
            return weight.tensor.requires_grad
        return leaf.requires_grad and contents_of(leaf) is not None  # of another part of the model

    for target in tracked:
        if is_view_without_grad(tensor := target.tensor):
            continue
        sources = _leaves_behind(tensor)
        base = base_of(tensor)
        follows_base = base is not None and base.requires_grad == tensor.requires_grad
        weight = weights.get(id(base)) if follows_base else None
        if weight is not None and (region := _region_in(weight.tensor, tensor)):
            links.views[target.name] = weight.name, region
        elif any(trains(leaf) for leaf in sources if leaf is not tensor):
            links.computed.append(target.name)
    return links


class _NoGraph(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, values: Tensor, name: str) -> Tensor:
        context.tensor_name = name
        return values.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        raise RecordingError(
            f"{context.tensor_name} was computed from a weight in the model's set-up code, so its "
            "gradient cannot reach that weight. Compute it in forward or, if it is meant to be a "
            "constant, from weight.detach()."
        )


def _check_shared_memory(
    targets: Sequence[ModelTensor], recipes: Mapping[ModelTensor, Recipe]
) -> None:
    """Raise for a tensor that shared a weight's memory before a shard replaced that weight."""
    before = {target: _unsharded(target) for target in targets}
    if all(tensor is target.tensor for target, tensor in before.items()):
        return
    sharing: dict[UntypedStorage, list[ModelTensor]] = {}
    for target, tensor in before.items():
        if not is_wrapper(tensor):
            sharing.setdefault(tensor.untyped_storage(), []).append(target)
    parted = [
        f"{other.name} (of {weight.name})"
        for group in sharing.values()
        if len(group) > 1
        for weight in group
        if before[weight] is not weight.tensor
        for other in group
        if before[other] is not before[weight]
        and not _is_recomputed(other)
        and _overlap(before[weight], before[other])
        and (weight.tensor.requires_grad or _has_changed(before[weight], recipes[weight]))
    ]
    if parted:
        raise RecordingError(
            "Sharding has parted views from their weights, so they would keep their first values: "
            f"{listed(parted)}. Take each view in forward. For a tie, give both modules the same "
            "Parameter. For a copy, use weight.detach().clone()."
        )


def _has_changed(whole: Tensor, recipe: Recipe) -> bool:
    """Return whether a rule, checkpoint or edit gives the shard other values than `whole` had."""
    earlier = recipe_for(whole)
    return earlier is None or earlier.cast(recipe.dtype).digest() != recipe.digest()


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors on one storage surely share elements."""
    if not first.numel() or not second.numel():
        return False
    one, other = StridedRegion.of(first), StridedRegion.of(second)
    starts = one.offset * first.itemsize, other.offset * second.itemsize
    return (
        starts[0] == starts[1]
        or (one.is_dense and starts[0] <= starts[1] < starts[0] + first.nbytes)
        or (other.is_dense and starts[1] <= starts[0] < starts[1] + second.nbytes)
    )


def _unsharded(target: ModelTensor) -> Tensor:
    whole = tensor_before_sharding(target.slots[0])
    return target.tensor if whole is None else whole


def _is_recomputed(target: ModelTensor) -> bool:
    return all(slot.path in recomputed_attributes(slot.module) for slot in target.slots)


def _region_in(weight: Tensor, view: Tensor) -> StridedRegion | None:
    """Return the region of `view` within `weight`, if it still is a plain view of it."""
    if is_wrapper(weight) or weight.untyped_storage() is not view.untyped_storage():
        return None
    is_plain = view.dtype == weight.dtype and not view.is_conj() and not view.is_neg()
    whole, region = StridedRegion.of(weight), StridedRegion.of(view)
    if not (is_plain and whole.is_dense and weight.is_leaf):
        return None
    return region._replace(offset=region.offset - whole.offset)


def _leaves_behind(tensor: Tensor) -> Iterator[Tensor]:
    """Return the tensors that would get a gradient from `tensor`."""
    base = viewed_tensor(tensor)  # torch refuses to give the `grad_fn` of some views
    if base.is_leaf:
        yield base
    nodes = [base.grad_fn]
    seen = set(nodes)
    for node in nodes:
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
        following = {each for each, _ in node.next_functions} - seen if node else set()
        seen |= following
        nodes += following
