"""Every use of torch's private distributed API that layouts need."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from shardinit.layout.splits import Split, in_order_applied

__all__ = [
    "ShardedTensor",
    "group_of",
    "is_distributed",
    "listed_shards",
    "local_tensor",
    "splits_by_dim",
]


def is_distributed(tensor: Tensor) -> bool:
    """Whether `tensor` is a `DTensor` or a `ShardedTensor`."""
    return isinstance(tensor, (DTensor, ShardedTensor))


def group_of(tensor: ShardedTensor) -> ProcessGroup:
    group: ProcessGroup = tensor._process_group
    return group


def local_tensor(tensor: DTensor) -> Tensor:
    """This rank's data, outside autograd."""
    local = tensor._local_tensor
    if isinstance(local, AsyncCollectiveTensor):
        local = local.wait()
    return local.detach()


def listed_shards(tensor: DTensor) -> list[tuple[Tensor, Sequence[int]]] | None:
    """The shards and their offsets, if the local tensor lists them, as a `LocalShardsWrapper` does.

    The placements of such a tensor are only nominal.
    """
    local: Any = tensor._local_tensor
    if not hasattr(local, "local_shards"):
        return None
    if tensor.device_mesh.ndim > 1:
        raise TypeError(
            f"A DTensor over a {type(local).__name__} needs a mesh of one axis, as it does not say "
            "which ranks are replicas. Use a ShardedTensor (in TorchRec, output_dtensor=False)."
        )
    # With no shard, it still reports one offset.
    return list(zip(local.local_shards(), local.local_offsets(), strict=False))


def splits_by_dim(tensor: DTensor, coordinate: Sequence[int]) -> dict[int, list[Split]]:
    """The splits of each sharded dim, in the order in which they apply."""
    spec = tensor._spec
    by_dim: dict[int, dict[int, Split]] = {}
    for axis, placement in enumerate(spec.placements):
        if isinstance(placement, (Shard, _StridedShard)):
            stripes = int(getattr(placement, "split_factor", 1))
            split = Split(spec.mesh.size(axis), coordinate[axis], stripes)
            by_dim.setdefault(placement.dim % len(spec.shape), {})[axis] = split
        elif not isinstance(placement, Replicate):
            raise ValueError(
                f"The tensor is placed as {placement!r} on mesh axis {axis}, so no rank holds its "
                "values. Redistribute it to Shard or Replicate first."
            )
    strided = any(isinstance(placement, _StridedShard) for placement in spec.placements)
    # Views of a DTensor clear this flag: their stripes are real ones.
    if strided and getattr(spec, "use_strided_shard_as_shard_order", True):
        for dim, axes in by_dim.items():
            _check_stripes_counted(list(axes.values()), spec.num_shards_map[dim])
        return {dim: in_order_applied(list(axes.values())) for dim, axes in by_dim.items()}
    order = {entry.tensor_dim: entry.mesh_dims for entry in spec.shard_order or ()}
    return {dim: [axes[axis] for axis in order.get(dim, axes)] for dim, axes in by_dim.items()}


def _check_stripes_counted(splits: Sequence[Split], counted: int) -> None:
    """Torch 2.11 does not count strided shards, so `fully_shard` mislabels a cut of one."""
    cuts = [split for split in splits if split.parts > 1]
    if any(cut.stripes > 1 for cut in cuts[1:]) and counted < math.prod(c.parts for c in cuts):
        raise ValueError(
            "The tensor's strided shards are sharded again on the same dim, and this torch's "
            "placements do not say in which order. Use torch 2.13 or later, or have fully_shard "
            "cut another dim, with shard_placement_fn."
        )
