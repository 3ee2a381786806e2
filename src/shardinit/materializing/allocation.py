"""Give each meta tensor's local part its memory, without touching the model yet."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from shardinit._torch import FsdpShard, fsdp_shards, is_meta
from shardinit.kernels import allocate, share_huge_pages
from shardinit.layout import (
    Piece,
    PlainShard,
    ShardedKind,
    StridedRegion,
    as_replicated,
    is_partial,
    is_plain_shard,
    kind_of,
    layout_of,
    local_tensors,
    with_zero_padding_,
)
from shardinit.materializing.live import writable_alias
from shardinit.materializing.targets import ChosenRecipe
from shardinit.model import ModelTensor
from shardinit.ranks import rank_device
from shardinit.stream import Window, contiguous_strides

_CPU = torch.device("cpu")


@dataclass(eq=False, slots=True)
class Allocation:
    target: ModelTensor
    values: Tensor  # laid out like the target, and not yet written
    local_bytes: int
    padded: tuple[FsdpShard, Tensor] | None = None
    is_new: bool = True  # False for the memory that a live tensor has

    def pieces(self, chosen: ChosenRecipe) -> Sequence[Piece]:
        """Return the places that the chosen recipe fills."""
        values = self.values
        if not kind_of(values) and values.numel():  # `layout_of` would take longer than the fill
            return [Piece(values, _whole(values.shape))]
        if is_partial(values) and chosen.recipe.is_zero:
            values = as_replicated(values)
        return layout_of(values).pieces


@functools.lru_cache(maxsize=1024)
def _whole(shape: tuple[int, ...]) -> Window:
    return Window(shape, (0,) * len(shape))


def check_device(
    device: torch.device | str | int | None, group: ProcessGroup | None = None
) -> torch.device | None:
    """Return the device that the user asked for. A bare "cuda" becomes this rank's GPU."""
    if device is not None and torch.device(device).type == "meta":
        raise ValueError("device must be one with memory, not 'meta'.")
    return None if device is None else rank_device(device, group)


def allocate_all(
    model: nn.Module,
    parameters: Iterable[Tensor],
    sources: Sequence[tuple[ModelTensor, ChosenRecipe]],
    device: torch.device | None,
) -> dict[ModelTensor, Allocation]:
    """Return the memory for each target: new for a meta tensor, and its own for a live one."""
    shards = fsdp_shards(model)
    if device == _CPU and any(shard.is_offloaded for shard in shards.values()):
        device = None  # only the shards are offloaded: forward needs all else on the mesh's device
    default = functools.cache(lambda: device or _model_device(parameters))
    allocations = {}
    sharing: dict[object, list[ModelTensor]] = {}
    on_cpu = set()
    for target, source in sources:
        tensor = target.tensor
        kind = kind_of(tensor)
        if not (kind.is_meta(tensor) if kind else is_meta(tensor)):
            allocations[target] = _in_place(target)
            continue
        if kind and not is_plain_shard(tensor):
            where = device or _mesh_device(tensor) or default()
            allocations[target] = _sharded(target, kind, where, shards.get(id(tensor)))
            continue
        is_nested = tensor.is_contiguous() or StridedRegion.of(tensor).is_nested
        sharing.setdefault(tensor.untyped_storage() if is_nested else target, []).append(target)
        # As after `model.cuda()`, which moves only parameters and buffers.
        if target.slots[0].kind == "attribute" and all(
            s.kind == "attribute" and (s.in_object or source.recipe.on_cpu) for s in target.slots
        ):
            on_cpu.add(target)
    for group in sharing.values():
        where = _CPU if on_cpu.issuperset(group) else default()
        for target, values in zip(group, _plain([t.tensor for t in group], where), strict=True):
            if is_plain_shard(target.tensor):
                with_zero_padding_(PlainShard.of(target.tensor).mark_(values))
            allocations[target] = Allocation(target, values, values.nbytes)
    new = (each.values for each in allocations.values() if each.is_new)
    share_huge_pages(local for values in new for local in local_tensors(values))
    return allocations


def _in_place(target: ModelTensor) -> Allocation:
    """Return the memory that a live tensor has."""
    tensor, kind = target.tensor, kind_of(target.tensor)
    values = kind.allocate(tensor, _alias) if kind else writable_alias(tensor)
    return Allocation(target, values, _local_bytes(values), is_new=False)


def _alias(local: Tensor) -> Tensor:
    return local if is_meta(local) else writable_alias(local)


def _local_bytes(values: Tensor) -> int:
    return sum(local.nbytes for local in local_tensors(values))


def _mesh_device(tensor: Tensor) -> torch.device | None:
    """Return the device of the mesh that `tensor` is spread over, if there is one."""
    spread = kind.spread_over(tensor) if (kind := kind_of(tensor)) else None
    return torch.device(spread.device_type) if isinstance(spread, DeviceMesh) else None


def _model_device(parameters: Iterable[Tensor]) -> torch.device:
    """Return the mesh's device, else that of the model's values, else torch's default."""
    found = None
    for parameter in parameters:
        kind = kind_of(parameter)
        if kind and (device := _mesh_device(parameter)) and device.type != "meta":
            return device
        if found is None and not (kind.is_meta(parameter) if kind else is_meta(parameter)):
            found = next((local.device for local in local_tensors(parameter)), None)
    found = found or torch.get_default_device()
    return _CPU if found.type == "meta" else found


def _sharded(
    target: ModelTensor, kind: ShardedKind[Any], device: torch.device, shard: FsdpShard | None
) -> Allocation:
    """Allocate a sharded tensor. One of FSDP2's lies at the start of a padded buffer."""
    if shard is None:
        values = kind.allocate(target.tensor, lambda old: allocate(old.shape, old.dtype, device))
        return Allocation(target, values, _local_bytes(values))
    (old,) = kind.local_tensors(target.tensor)
    if shard.is_pinned:
        size = shard.padded_numel * old.itemsize
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        memory = memory.view(old.dtype).data
    else:
        memory = allocate((shard.padded_numel,), old.dtype, _CPU if shard.is_offloaded else device)
    if old.nbytes < memory.nbytes:
        memory.data.view(torch.uint8)[old.nbytes :].zero_()
    local = memory.as_strided(old.shape, contiguous_strides(old.shape)).data
    values = kind.allocate(target.tensor, lambda _: local)
    return Allocation(target, values, local.nbytes, (shard, memory))


def _plain(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Allocate tensors that share a meta storage. A tensor that is alone takes only its size."""
    first = tensors[0]
    if len(tensors) == 1:
        is_dense = first.is_contiguous() or StridedRegion.of(first).is_dense
        return [allocate(first.shape, first.dtype, device, first.stride() if is_dense else None)]
    storage = allocate((first.untyped_storage().nbytes(),), torch.uint8, device)
    if not any(StridedRegion.of(t).is_dense and t.nbytes == storage.nbytes for t in tensors):
        storage.zero_()  # the gaps would reach a checkpoint, which saves whole storages
    return [
        StridedRegion.of(t)
        .view_of(storage[: len(storage) - len(storage) % t.itemsize].view(t.dtype))
        .data
        for t in tensors
    ]
