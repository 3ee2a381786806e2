"""Live tensors from each rank's own generator take the first rank's values."""

import functools
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardinit
from shardinit.exchange import broadcasts
from tests.checks.collectives import count_collectives
from tests.support.ranks import run_ranks


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3, 3))

    def forward(self, hidden_states, top_k_index, top_k_weights):
        return hidden_states


def live_parts(seed):
    torch.manual_seed(seed)
    head = nn.Linear(3, 5)
    head.scale = nn.Parameter(torch.randn(()))
    head.register_buffer("features", torch.randn(7, 3).bfloat16().t())
    head.register_buffer("mask", torch.rand(9) > 0.5, persistent=False)
    head.register_buffer("expanded", torch.randn(1, 3).expand(2, 3))
    with torch.inference_mode():
        head.register_buffer("phases", torch.randn(3, dtype=torch.complex128))
    return nn.Sequential(head, nn.Linear(3, 3).requires_grad_(False), Experts())


def with_live_parts():
    return shardinit.defer(lambda: nn.Sequential(nn.Linear(3, 3))).append(
        live_parts(dist.get_rank())
    )


def tensors(module):
    named = (*module.named_parameters(), *module.named_buffers())
    return {n: t.full_tensor() if isinstance(t, DTensor) else t.clone() for n, t in named}


def same(module, expected):
    found, expected = tensors(module), tensors(expected)
    return found.keys() == expected.keys() and all(
        torch.equal(found[n], expected[n]) for n in found
    )


CONFIGS = {
    "FSDP": {},
    "HSDP": {"sharding_size": 2},
    "replicated": {"sharding_size": 1},
    "ignored": {"ignored_modules": ["1.0", "1.1"]},
    "experts": {"expert_parallel_size": 2, "moe_modules": "1.2", "reshard_local_experts": False},
}


def _by_shard():
    for name, config in CONFIGS.items():
        model = shardinit.shard(with_live_parts(), config)
        shardinit.materialize(model, seed=0)
        yield name, same(model[1], live_parts(0)) and not shardinit.audit(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(broadcasts, "BUCKET_BYTES", 32)
        model = shardinit.shard(live_parts(dist.get_rank()), CONFIGS["HSDP"])
        yield "all live, in many buckets", same(model, live_parts(0))

    model = shardinit.defer(lambda: nn.Sequential(nn.Linear(3, 3)))
    if rank := dist.get_rank():
        model.register_buffer("own", torch.full((rank,), rank))
    shardinit.shard(model)
    yield "live on some ranks only", not rank or model.own.tolist() == [rank] * rank


def _by_materialize(grid):
    rank = dist.get_rank()
    model = with_live_parts()
    del model[1][0].scale
    own = model[1][1]
    own.register_buffer("first_row", torch.tensor(rank))
    before = own.weight.clone()
    fully_shard(model[0], mesh=grid)
    fully_shard(model[1], mesh=grid, ignored_params=set(own.parameters()))
    fully_shard(model, mesh=grid)
    model.register_buffer("in_root", torch.tensor(rank))
    shardinit.materialize(model, seed=0)
    rows = torch.cat([live_parts(0)[0].weight[:3], live_parts(1)[0].weight[3:]])
    yield "the user's HSDP", torch.equal(model[1][0].weight.full_tensor(), rows)
    yield "its buffers", torch.equal(model[1][0].features, live_parts(0)[0].features)
    yield "a buffer of a root without parameters", model.in_root.item() == 0
    yield "a part that FSDP2 ignores", torch.equal(own.weight, before) and own.first_row == rank

    model = with_live_parts()
    shardinit.materialize(model, seed=0, process_group=dist.group.WORLD)
    yield "plain parts", same(model[1], live_parts(rank))

    model = shardinit.shard(with_live_parts(), mesh=grid["outer"])
    shardinit.materialize(model, seed=0, process_group=dist.group.WORLD)
    yield "plain parts along another axis", same(model[1], live_parts(rank % 2))


def _copied_into_deferred():
    def materialized(seed, values):
        torch.manual_seed(seed)
        np.random.seed(seed)
        given = values()
        model = shardinit.defer(nn.Linear, 3, 3)
        shardinit.defer(lambda m: m.bias.data.copy_(torch.as_tensor(given)), model)
        shardinit.materialize(shardinit.shard(model, CONFIGS["replicated"]), seed=0)
        return model

    for name, values in {
        "torch": lambda: torch.rand(3),
        "NumPy": lambda: np.random.rand(3),
    }.items():
        with pytest.raises(shardinit.RecordingError, match="one seed on all ranks"):
            materialized(dist.get_rank(), values)
        yield f"copied from {name}", not shardinit.audit(materialized(0, values))


class Codes(nn.Parameter):
    """Like bitsandbytes' parameters, which quantise in `to`, and keep scales in an attribute."""

    def to(self, *args, **kwargs):
        return self


def _sparse_and_quantised():
    makers = {
        "coo": Tensor.to_sparse,
        "csr": Tensor.to_sparse_csr,
        "scaled": lambda dense: torch.quantize_per_tensor(dense, dense.max(), 0, torch.qint8),
        "negated": lambda dense: torch.complex(dense, dense).conj().imag,
        "nested": lambda dense: torch.nested.nested_tensor([dense[0], dense[1, :2]]),
    }

    def sharded(seed, keep=nn.Module.register_buffer):
        torch.manual_seed(seed)
        model, dense = nn.Linear(3, 3), torch.randn(4, 4).relu()
        for name, make in makers.items():
            keep(model, name, make(dense))
        return shardinit.shard(model)

    with warnings.catch_warnings(action="ignore"):  # of prototypes and deprecations
        with pytest.raises(shardinit.RecordingError, match="coo, csr, scaled"):
            sharded(dist.get_rank())
        yield "sparse, from one seed", sharded(0).coo.is_sparse
        yield "sparse, in attributes", sharded(dist.get_rank(), setattr).coo.is_sparse


def _quantised():
    def sharded(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 3)
        model.register_buffer("codes", Codes(torch.randint(99, (8,)), requires_grad=False))
        return shardinit.shard(model)

    with pytest.raises(shardinit.RecordingError, match="codes, which are quantised"):
        sharded(dist.get_rank())
    yield "quantised, from one seed", not shardinit.audit(sharded(0))


def _collectives():
    def count(build, seed):
        torch.manual_seed(seed)
        return count_collectives(shardinit.shard, build())

    def stack(depth):
        return nn.Sequential(*(nn.Linear(2, 2) for _ in range(depth)))

    small, large = functools.partial(stack, 1), functools.partial(stack, 8)
    yield "none more for a deferred model", count(lambda: shardinit.defer(small), 0) == 5
    yield "nothing equal is sent", count(large, 0) == 6
    yield "as many for any depth", count(small, dist.get_rank()) == count(large, dist.get_rank())


def _all_checks():
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    checks = [*_by_shard(), *_by_materialize(grid), *_copied_into_deferred(), *_collectives()]
    checks += [*_quantised(), *_sparse_and_quantised()]
    return [name for name, holds in checks if not holds]


def test_replicas_take_the_first_ranks_values_and_a_ranks_own_parts_stay():
    assert run_ranks(4, _all_checks) == [[]] * 4
