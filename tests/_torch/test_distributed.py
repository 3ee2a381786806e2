"""The private parts of DTensor, FSDP2 and process groups still do what we rely on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from shardinit import _torch
from tests.support.ranks import fake_rank, run_alone, run_ranks


@pytest.fixture
def grid():
    with fake_rank(3, 4):
        yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def test_plain_shards_apply_in_mesh_order(grid):
    tensor = DTensor.from_local(torch.ones(2), grid, [Shard(0), Shard(0)])
    assert _torch.shard_order(tensor) == {0: (0, 1)}
    assert _torch.counted_shards(tensor, 0) == 4
    assert _torch.dim_and_stripes(Replicate()) is None


def test_fsdp_over_tensor_parallelism_notes_its_order_as_stripes(grid):
    layer = parallelize_module(nn.Linear(8, 8), grid["tp"], ColwiseParallel(), src_data_rank=None)
    weight = fully_shard(layer, mesh=grid["dp"]).weight
    assert list(map(_torch.dim_and_stripes, weight.placements)) == [(0, 2), (0, 1)]
    assert _torch.shard_order(weight) is None


def test_a_dtensor_takes_new_local_data(grid):
    tensor = DTensor.from_local(torch.empty(2, device="meta"), grid["dp"], [Shard(0)])
    _torch.install_(tensor, _torch.placed_like(tensor, torch.ones(2)))
    assert (tensor.shape, tensor.is_meta, tensor.to_local().tolist()) == ((4,), False, [1, 1])


def test_a_pending_collective_is_unwrapped(grid):
    pending = AsyncCollectiveTensor(torch.ones(2))
    tensor = _torch.placed_like(DTensor.from_local(torch.ones(2), grid["dp"]), pending)
    assert type(_torch.local_tensor(tensor)) is torch.Tensor


def test_fsdp_keeps_the_padded_memory_that_it_is_given(grid):
    offload = CPUOffloadPolicy(pin_memory=False)
    layer = fully_shard(nn.Linear(4, 3, bias=False), mesh=grid["dp"], offload_policy=offload)
    shard = _torch.fsdp_shards(layer)[id(layer.weight)]
    assert (shard.padded_numel, shard.is_offloaded, shard.is_pinned) == (8, True, False)
    memory = torch.ones(8)
    _torch.install_(layer.weight, _torch.placed_like(layer.weight, memory[:4].view(1, 4)))
    shard.use(memory)
    layer(torch.ones(4))
    layer.reshard()
    assert layer.weight.to_local().data_ptr() == memory.data_ptr()


def _groups():
    with _torch.naming_groups("ours"):
        group = dist.new_group([0], use_local_synchronization=True)
    tensor = sharded_tensor.empty(ChunkShardingSpec(0, ["rank:0/cpu"]), 2, process_group=group)
    return (
        group.group_name,
        isinstance(tensor, _torch.ShardedTensor),
        _torch.group_of(tensor) is group,
    )


def test_a_group_takes_our_name_and_a_sharded_tensor_knows_its_group():
    assert run_ranks(1, _groups) == [("ours", True, True)]


def _as_one_of_many():
    _torch.init_fake_process_group(5, 1000)
    dist.all_reduce(torch.ones(1))
    return dist.get_rank(), dist.get_world_size()


def test_a_fake_group_needs_no_other_rank():
    assert run_alone(_as_one_of_many) == (5, 1000)
