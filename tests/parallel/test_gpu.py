"""`shard` on NCCL ranks that have not selected a device."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardinit
from shardinit._torch.groups import without_splitting
from tests.support.gpus import run_gpu_ranks


def _net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))


def _step(model, device):
    shardinit.materialize(model, seed=0)
    model(torch.ones(3, 6, device=device)).sum().backward()
    return {str(p.grad.device) for p in model.parameters()}, shardinit.fingerprint(model)


def _in_subgroups():
    """Both ranks on a group of their own; then one alone, while the other makes no call."""
    device = torch.device("cuda", dist.get_rank())
    pair, last = dist.new_group([0, 1]), dist.new_group([1])
    config = {"sharding_size": 1, "ignored_modules": "2"}  # needs new groups
    model = shardinit.shard(shardinit.defer(_net), config, process_group=pair)
    seen = [_step(model, device)]
    if dist.get_rank() == 1:
        model = shardinit.shard(shardinit.defer(_net), process_group=last)
        seen.append(_step(model, device))
    with pytest.raises(shardinit.ConfigError, match="offload_to_cpu: rank 0 has False"):
        shardinit.shard(_net(), {"offload_to_cpu": dist.get_rank()})
    return seen


def _in_stages():
    """Only the first stage makes groups, which a split of the world's communicator would hang."""
    with without_splitting():
        rank, pairs = dist.get_rank(), (dist.new_group([0, 1]), dist.new_group([2]))
    config = {"sharding_size": 1} if rank < 2 else {}
    model = shardinit.shard(shardinit.defer(_net), config, process_group=pairs[rank // 2])
    return _step(model, torch.device("cuda", rank))


def _fingerprint():
    model = shardinit.defer(_net)
    shardinit.materialize(model, seed=0, device="cpu")
    return shardinit.fingerprint(model)


@pytest.mark.gpu(2)
def test_a_subgroup_puts_each_rank_on_its_own_gpu():
    first, second = ({"cuda:0"}, _fingerprint()), ({"cuda:1"}, _fingerprint())
    assert run_gpu_ranks(2, _in_subgroups) == [[first], [second, second]]


@pytest.mark.gpu(3)
def test_one_stage_makes_groups_in_a_world_that_is_bound_to_devices():
    expected = [({f"cuda:{rank}"}, _fingerprint()) for rank in range(3)]
    assert run_gpu_ranks(3, _in_stages, bind=True) == expected
