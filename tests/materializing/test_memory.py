"""A rank's peak memory is its shard and little more."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit
from tests.deferred.constructors import holding
from tests.support.memory import MiB, peak_growth
from tests.support.models import LLAMA_405B, llama
from tests.support.ranks import fake_rank, run_alone


def _405b():
    return shardinit.shard(shardinit.defer(lambda: llama(**LLAMA_405B).bfloat16()))


def _uneven_table():
    return fully_shard(shardinit.defer(nn.Embedding, 8_000_001, 64, padding_idx=-1))


def _peak_as_rank(build, rank, world_size):
    with fake_rank(rank, world_size):
        model = build()
        with peak_growth() as growth:
            shardinit.materialize(model, seed=0)
            for module in model.modules():  # where FSDP2 would pad an uneven shard by copying it
                if hasattr(module, "_get_fsdp_state"):
                    module._get_fsdp_state()._lazy_init()
        parameters = list(model.parameters())
        shard = sum(parameter.to_local().nbytes for parameter in parameters)
        return growth.bytes, shard, sum(parameter.numel() for parameter in parameters)


@pytest.mark.parametrize(
    ("build", "rank", "world_size", "size"),
    [(_405b, 777, 1024, 405e9), (_uneven_table, 3, 4, 512e6)],
)
def test_a_rank_pays_for_its_shard_alone(build, rank, world_size, size):
    growth, shard, parameters = run_alone(_peak_as_rank, build, rank, world_size)
    assert parameters == pytest.approx(size, rel=0.01)
    assert 0.9 * shard < growth <= shard * 1.02 + 64 * MiB


SHAPE = (4096, 8192)


def _by_hand():
    return torch.empty(SHAPE).uniform_(-1, 1).erfinv_().mul_(0.02).add_(0.1).clamp_(-2, 2)


def _many_inputs():
    return sum(torch.randn(SHAPE) * torch.rand(SHAPE[1]) for _ in range(4)).bfloat16()


def _rearranged():
    fused = torch.cat([torch.randn(SHAPE).t()[::2], torch.zeros(4096, 4096)])
    fused[[3, 5000]] = 1
    return fused.tril()


def _other_draws():
    return torch.empty(SHAPE).exponential_() * torch.empty(SHAPE).bernoulli_(0.5)


def _scratch(build):
    shardinit.materialize(shardinit.defer(lambda: holding(_warm_up())), seed=0)
    model = shardinit.defer(lambda: holding(build()))
    with peak_growth() as growth:
        shardinit.materialize(model, seed=0, max_scratch_bytes=MiB)
    return growth.bytes - model.w.nbytes


def _warm_up():
    """Page in torch's code, which would count as growth."""
    return torch.rand(999).erfinv_().log().add_(1).clamp_(-2, 2).bfloat16()


@pytest.mark.parametrize("build", [_by_hand, _many_inputs, _rearranged, _other_draws])
def test_a_chain_of_local_steps_needs_little_scratch(build):
    assert run_alone(_scratch, build) <= 16 * MiB
