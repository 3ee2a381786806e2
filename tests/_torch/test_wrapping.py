"""Our patches to `fully_shard` and to new groups give torch's results, and are gone afterwards."""

import contextlib
import itertools
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.distributed.tensor import DTensor

import shardinit
from shardinit._torch import fsdp_shards
from shardinit._torch.groups import inheriting_timeout, timeout_of, without_splitting
from shardinit._torch.wrapping import LazyChunks, wrapping_quickly
from tests.support.ranks import fake_rank, run_ranks


def test_lazy_chunks_are_torchs():
    for rows, count, dim in itertools.product(range(10), range(1, 7), (0, 1)):
        tensor = torch.arange(rows * 3.0).view(rows, 3).movedim(0, dim)
        lazy = LazyChunks(tensor, count, dim)
        for index, chunk in enumerate(_fsdp_param._chunk_with_empty(tensor, count, dim)):
            assert torch.equal(lazy[index], chunk)


def _cuts(monkeypatch):
    """How often `fully_shard` cuts a tensor into all its chunks, and the shard that it makes."""
    calls, chunk = [], torch.chunk
    with monkeypatch.context() as patch, fake_rank(2, 4), wrapping_quickly():
        patch.setattr(torch, "chunk", lambda *args, **kw: calls.append(1) or chunk(*args, **kw))
        layer = nn.Linear(1, 5, bias=False)
        layer.weight.data = torch.arange(5.0)[:, None]
        fully_shard(layer, mesh=init_device_mesh("cpu", (4,)))
        return len(calls), layer.weight.to_local().tolist()


def test_the_patch_lasts_for_the_block_and_gives_way_on_an_unchecked_torch(monkeypatch):
    before = _fsdp_param._chunk_with_empty
    assert _cuts(monkeypatch) == (0, [[4]])
    assert _fsdp_param._chunk_with_empty is before
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert _cuts(monkeypatch) == (2, [[4]])


def _records(wrapping):
    """What FSDP2 notes of even, uneven and empty shards of deferred parameters."""
    with fake_rank(2, 4), wrapping():
        model = shardinit.defer(lambda: nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5)))
        model.append(shardinit.defer(nn.RMSNorm, 2).requires_grad_(False))
        fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
        noted = []
        for parameter in model.parameters():
            (record,) = fsdp_shards(model)[id(parameter)]._records
            tensors = parameter, parameter._local_tensor, record._sharded_param_data
            noted += [(type(t), t.shape, t.stride(), t.dtype, t.requires_grad) for t in tensors]
            noted += [parameter._spec.placements, isinstance(parameter, nn.Parameter)]
            noted += [(k, v) for k, v in vars(record).items() if isinstance(v, torch.Size)]
            noted += [(k, v) for k, v in vars(record).items() if "stride" in k]
        shardinit.materialize(model, seed=0)
        return noted, [parameter.to_local().tolist() for parameter in model.parameters()]


def test_deferred_parameters_are_cut_as_without_the_patches():
    assert _records(wrapping_quickly) == _records(contextlib.nullcontext)
    assert "new_zeros" not in vars(nn.Parameter)
    assert "detach" not in vars(DTensor)


def test_units_share_the_groups_that_they_reshard_over():
    with fake_rank(2, 4), wrapping_quickly():
        mesh, counts = init_device_mesh("cpu", (4,)), []
        for _ in range(3):
            fully_shard(nn.Linear(4, 4), mesh=mesh, reshard_after_forward=2)
            counts.append(dist.get_pg_count())
    assert len(set(counts)) == 1


class _Asked(Exception):
    pass


def _new_groups():
    patient = dist.new_group(timeout=timedelta(hours=7))
    with inheriting_timeout(patient):
        heir = dist.new_group()
    timeouts = timeout_of(heir), timeout_of(dist.new_group())

    def ask(*args):
        raise _Asked

    # Only NCCL can split, so all that shows here is whether torch looks for a communicator.
    distributed_c10d._get_split_source = ask
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
    others = [1 - dist.get_rank()]
    with pytest.raises(_Asked):
        dist.new_group(others)
    with without_splitting():
        assert dist.new_group(others) == dist.GroupMember.NON_GROUP_MEMBER
    dist.group.WORLD.bound_device_id = None
    return timeouts


def test_new_groups_inherit_a_timeout_and_need_not_split():
    for inherited, default in run_ranks(2, _new_groups):
        assert inherited.total_seconds() == pytest.approx(7 * 3600, abs=1)  # torch 2.16 rounds up
        assert default == dist.default_pg_timeout
