"""Give each meta tensor's local part its memory, without touching the model yet."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import FsdpShard, fsdp_shards, local_tensor, placed_like
from shardinit.kernels import allocate
from shardinit.layout import StridedRegion
from shardinit.model import ModelTensor
from shardinit.weights.sources import Source

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Allocation:
    target: ModelTensor
    values: Tensor  # laid out like the target, and not yet written
    local_bytes: int
    padded: tuple[FsdpShard, Tensor] | None = None


def check_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is not None and torch.device(device).type == "meta":
        raise ValueError("device must be one with memory, not 'meta'.")
    return None if device is None else torch.device(device)


def allocate_all(
    model: nn.Module, sources: Sequence[tuple[ModelTensor, Source]], device: torch.device | None
) -> dict[ModelTensor, Allocation]:
    shards = fsdp_shards(model)
    if device == _CPU and any(shard.is_offloaded for shard in shards.values()):
        device = None  # only the shards are offloaded: forward needs all else on the mesh's device
    allocations = {}
    sharing: dict[object, list[ModelTensor]] = {}
    on_cpu = set()
    for target, source in sources:
        tensor = target.tensor
        if isinstance(tensor, DTensor):
            where = device or torch.device(tensor.device_mesh.device_type)
            allocations[target] = _sharded(target, tensor, where, shards.get(id(tensor)))
            continue
        is_nested = tensor.is_contiguous() or StridedRegion.of(tensor).is_nested
        sharing.setdefault(tensor.untyped_storage() if is_nested else target, []).append(target)
        # As after `model.cuda()`, which moves only parameters and buffers.
        if target.slots[0].kind == "attribute" and all(
            s.kind == "attribute" and (s.in_object or source.recipe.on_cpu) for s in target.slots
        ):
            on_cpu.add(target)
    default = device or _model_device(list(model.parameters()))
    for group in sharing.values():
        where = _CPU if on_cpu.issuperset(group) else default
        for target, values in zip(group, _plain([t.tensor for t in group], where), strict=True):
            allocations[target] = Allocation(target, values, values.nbytes)
    return allocations


def _model_device(parameters: list[nn.Parameter]) -> torch.device:
    """Where plain tensors go: the mesh's device, else that of the model's values, else torch's."""
    choices = [
        *(torch.device(p.device_mesh.device_type) for p in parameters if isinstance(p, DTensor)),
        *(parameter.device for parameter in parameters if not parameter.is_meta),
        torch.get_default_device(),
    ]
    return next((device for device in choices if device.type != "meta"), _CPU)


def _sharded(
    target: ModelTensor, tensor: DTensor, device: torch.device, shard: FsdpShard | None
) -> Allocation:
    old = local_tensor(tensor)
    if shard is None:
        local = allocate(old.shape, old.dtype, device)
        return Allocation(target, placed_like(tensor, local), local.nbytes)
    size = shard.padded_numel * old.itemsize
    if shard.is_pinned:
        memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    else:
        memory = allocate((size,), torch.uint8, "cpu" if shard.is_offloaded else device)
    memory[old.nbytes :].zero_()
    memory = memory.view(old.dtype).data
    local = memory[: old.numel()].view(old.shape).data
    return Allocation(target, placed_like(tensor, local), local.nbytes, (shard, memory))


def _plain(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Tensors that share a meta storage share the real one. One alone takes only its size."""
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
