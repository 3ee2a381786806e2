"""The private parts of `DTensor`, `ShardedTensor` and process groups."""

import copy
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor  # TorchRec's tables
from torch.distributed._shard.sharded_tensor.shard import Shard as LocalShard
from torch.distributed._shard.sharding_spec.api import _infer_sharding_spec_from_shards_metadata
from torch.distributed.remote_device import _remote_device
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor.placement_types import _StridedShard

from shardinit._torch import internals
from shardinit._torch.tensors import is_wrapper, swap_contents_


def group_of(tensor: ShardedTensor) -> dist.ProcessGroup:
    """Return the tensor's process group, which torch keeps private."""
    group: dist.ProcessGroup = tensor._process_group
    return group


def with_local_shards(
    tensor: ShardedTensor, local: Sequence[Tensor], device_type: str
) -> ShardedTensor:
    """Return a ShardedTensor laid out like `tensor`, on `local`. No collectives.

    A shard that was placed on meta is placed on its new device, or, on another rank, on
    `device_type`. Torch's own constructors would refuse shards that are not contiguous.
    """
    pairs = list(zip(tensor.local_shards(), local, strict=True))
    devices = {tuple(shard.metadata.shard_offsets): str(new.device) for shard, new in pairs}
    metadata = copy.deepcopy(tensor.metadata())
    by_offsets = {tuple(each.shard_offsets): each for each in metadata.shards_metadata}
    spec: Any = tensor.sharding_spec()
    for offsets, each in by_offsets.items():
        if each.placement is not None and each.placement.device().type == "meta":
            device = devices.get(offsets, device_type)
            each.placement = _remote_device(f"rank:{each.placement.rank()}/{device}")
            spec = None
    spec = spec or _infer_sharding_spec_from_shards_metadata(metadata.shards_metadata)
    result = Tensor._make_wrapper_subclass(ShardedTensor, metadata.size, dtype=tensor.dtype)
    result._prepare_init(tensor._process_group)
    result._metadata, result._sharding_spec = metadata, spec
    result._local_shards = [
        LocalShard(
            new.requires_grad_(shard.tensor.requires_grad),
            by_offsets[tuple(shard.metadata.shard_offsets)],
        )
        for shard, new in pairs
    ]
    return result


def swap_shards_(tensor: ShardedTensor, other: ShardedTensor) -> None:
    """Exchange the local shards and the placements of two ShardedTensors."""
    for name in ("_local_shards", "_metadata", "_sharding_spec"):
        vars(tensor)[name], vars(other)[name] = vars(other)[name], vars(tensor)[name]


def local_tensor(tensor: DTensor) -> Tensor:
    """This rank's data. `to_local` would go through autograd, and may not wait for a collective."""
    local = tensor._local_tensor
    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def placed_like(tensor: DTensor, local: Tensor) -> DTensor:
    """Wrap `local` as `tensor` is. Unlike `from_local`, keep its device and the shards' order."""
    # Its `__init__` does nothing, slowly.
    return DTensor.__new__(DTensor, local, tensor._spec, requires_grad=False)


def with_placements(tensor: DTensor, placements: Sequence[Placement]) -> DTensor:
    """Wrap the local tensor anew. Unlike `from_local`, never move it to the mesh's device."""
    spec = DTensorSpec(tensor.device_mesh, tuple(placements), tensor._spec.tensor_meta)
    return DTensor.__new__(DTensor, tensor._local_tensor, spec, requires_grad=False)


def install_(tensor: Tensor, values: Tensor) -> Tensor:
    """Make the object `tensor`, to which optimisers and hooks refer, hold `values`.

    Returns what it held before.
    """
    # A new object, since the swap refuses one that a profiler has seen as an op's input.
    if isinstance(tensor, DTensor) and isinstance(values, DTensor):
        other = placed_like(values, values._local_tensor)
        swap_contents_(tensor, other)
        # A Python attribute, which the swap leaves.
        tensor._local_tensor, other._local_tensor = other._local_tensor, tensor._local_tensor
        return other
    swap_contents_(tensor, before := values.detach())
    if is_wrapper(values):
        vars(before).update(vars(tensor))
        vars(tensor).update(vars(values))
    return before


def dim_and_stripes(placement: Placement) -> tuple[int, int] | None:
    """The dim that a placement shards, and its split factor. FSDP2 over TP makes strided shards."""
    if isinstance(placement, _StridedShard):
        return placement.dim, int(internals.SPLIT_FACTOR.read(placement))
    return (placement.dim, 1) if isinstance(placement, Shard) else None


def shard_order(tensor: DTensor) -> dict[int, Sequence[int]] | None:
    """For each dim, the mesh axes in the order in which they cut it. Placements do not say.

    None where the order is encoded in split factors, as FSDP2 does it. Views of a DTensor clear
    that flag: their stripes are real ones.
    """
    spec: Any = tensor._spec
    strided = any(isinstance(placement, _StridedShard) for placement in spec.placements)
    flag = internals.STRIPES_ARE_ORDER
    if strided and (not flag.is_present(spec) or flag.read(spec)):
        return None
    return {entry.tensor_dim: entry.mesh_dims for entry in spec.shard_order or ()}


def counted_shards(tensor: DTensor, dim: int) -> int:
    """How many shards torch believes `dim` to have. FSDP2 derives its split factor from this."""
    return int(tensor._spec.num_shards_map[dim])
