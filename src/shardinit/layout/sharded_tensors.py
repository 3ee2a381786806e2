"""`ShardedTensor`, in which TorchRec keeps its tables, as a kind of sharded tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardinit._torch import ShardedTensor, group_of, swap_shards_, with_local_shards
from shardinit.layout.pieces import Layout, ShardedKind, check_local_shape, register_kind


@register_kind
class ShardedTensors(ShardedKind[ShardedTensor]):
    def matches(self, tensor: Tensor) -> bool:
        return isinstance(tensor, ShardedTensor)

    def pieces(self, tensor: ShardedTensor) -> Layout:
        shards = []
        for shard in tensor.local_shards():
            sizes = tuple(shard.metadata.shard_sizes)
            check_local_shape(shard.tensor, sizes, "its shard's metadata")
            shards.append((shard.tensor, shard.metadata.shard_offsets))
        return Layout.of_shards(tensor, tuple(tensor.metadata().size), shards)

    def local_tensors(self, tensor: ShardedTensor) -> Sequence[Tensor]:
        return [shard.tensor for shard in tensor.local_shards()]

    def spread_over(self, tensor: ShardedTensor) -> ProcessGroup:
        return group_of(tensor)

    def is_meta(self, tensor: ShardedTensor) -> bool:
        if tensor.local_shards():
            return super().is_meta(tensor)
        placements = (shard.placement for shard in tensor.metadata().shards_metadata)
        return all(each is not None and each.device().type == "meta" for each in placements)

    def allocate(
        self, tensor: ShardedTensor, memory_for: Callable[[Tensor], Tensor]
    ) -> ShardedTensor:
        local = [memory_for(old) for old in self.local_tensors(tensor)]
        # A rank with no shard must still name the type of device that the others use.
        device = (local[0] if local else memory_for(torch.empty(0, device="meta"))).device
        return with_local_shards(tensor, local, device.type)

    def install_(self, tensor: ShardedTensor, values: ShardedTensor) -> Tensor:
        swap_shards_(tensor, values)
        return values
