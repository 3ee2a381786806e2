"""Set-up code that seeds each rank differently."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardinit
from shardinit.materializing import rank_seeds
from tests.support.bits import bytes_of, model_bytes
from tests.support.eager import materialized
from tests.support.ranks import run_ranks

RANKS = range(4)


def _seeded(seed, dropped=0):
    torch.manual_seed(seed)
    torch.rand(dropped)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model.scalar = nn.Parameter(torch.randn(()))
    model.frozen = nn.Parameter(torch.randn(()), requires_grad=False)
    model.order = nn.Parameter(torch.randperm(8).float())
    model.register_buffer("table", torch.randn(5) * 2)
    model.register_buffer("copy", model[0].weight.detach().clone(), persistent=False)
    model[1].register_buffer("copy", model[1].weight.detach().clone())
    return model


def _with_a_part(seed):
    """The second layer is a rank's own."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8, bias=False))
    nn.init.normal_(model[1].weight, generator=torch.Generator().manual_seed(seed))
    return model


def _with_a_buffer(seed):
    model = nn.Linear(8, 8)
    model.register_buffer("table", torch.randn(5, generator=torch.Generator().manual_seed(seed)))
    return model


def _filled(model, **options):
    shardinit.materialize(model, seed=0, **options)
    return model_bytes(model)


def _layouts():
    rank, world, found = dist.get_rank(), dist.group.WORLD, {}
    by_rank = functools.partial(shardinit.defer, _seeded, 10 + rank, dropped=rank)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    found["fsdp"] = _filled(shardinit.shard(by_rank()))
    found["hsdp"] = _filled(shardinit.shard(by_rank(), {"sharding_size": 2}), process_group=world)
    model = parallelize_module(by_rank(), mesh["tp"], {"0": ColwiseParallel()})
    found["tp"] = _filled(shardinit.shard(model, mesh=mesh["dp"]))

    found["plain"] = _filled(by_rank(), process_group=world)
    model = by_rank()
    fully_shard(model, ignored_params={model.scalar, model.frozen, model[1].weight})
    shardinit.materialize(model, seed=0)
    found["ignored"] = [bytes_of(t) for t in (model[0].weight, model[1].weight, model[1].copy)]
    found["buffer"] = _filled(shardinit.shard(shardinit.defer(_with_a_buffer, rank)))
    model = shardinit.shard(shardinit.defer(_with_a_part, rank), mesh=mesh["dp"])
    found["parts"] = _filled(model, process_group=world)

    with (
        mock.patch.object(rank_seeds, "MAX_GATHERED_BYTES", 8),
        pytest.raises(shardinit.RecordingError, match=r"table has torch's.*one seed on all"),
    ):
        _filled(shardinit.shard(by_rank()))
    return found


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(len(RANKS), _layouts)


def _alone(rank):
    return model_bytes(materialized(lambda: _seeded(10 + rank, dropped=rank)))


@pytest.mark.parametrize("layout", ["fsdp", "hsdp", "tp"])
def test_a_sharded_model_is_that_of_the_first_ranks_seed(ranks, layout):
    assert all(found[layout] == _alone(0) for found in ranks)


def test_a_units_buffer_has_torchs_values_for_the_first_ranks_seed(ranks):
    assert all(found["buffer"]["table"] == bytes_of(_with_a_buffer(0).table) for found in ranks)


def test_plain_parameters_follow_each_ranks_seed(ranks):
    assert len({found["plain"]["0.weight"] for found in ranks}) == len(RANKS)
    for rank, found in enumerate(ranks):
        assert found["plain"] == _alone(rank)
        assert found["ignored"] == [_alone(0)["0.weight"], *[_alone(rank)["1.weight"]] * 2]


def test_a_part_that_is_sharded_over_some_ranks_follows_the_first_of_those(ranks):
    for rank, found in enumerate(ranks):
        assert found["parts"] == model_bytes(materialized(lambda r=rank: _with_a_part(r % 2)))
