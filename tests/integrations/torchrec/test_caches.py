"""Row writes to `fused_uvm_caching` tables. FBGEMM has a cache only on a GPU."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan

import shardinit
from shardinit.integrations.torchrec import distribute, empty_caches
from shardinit.integrations.torchrec.torchrec_internals import lookups_of
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import COLUMNS, SEED, bags, drawn, every_row, plan_for
from tests.support.gpus import run_gpu_ranks

TABLE, ROW = "embedding_bags.a.weight", torch.tensor([0])
REDRAW = {"init_fn": shardinit.create_init_fn(models.STRING), "key": shardinit.Key(SEED, "a")}


def _trained_and_written(device):
    module = bags("a")
    _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 1.0})
    placement = {"a": row_wise(compute_kernel="fused_uvm_caching")}
    plan = construct_module_sharding_plan(module, placement, device_type=device)
    model = distribute(module, seed=SEED, plan=ShardingPlan({"": plan}), device=device)
    table, batch = model.state_dict()[TABLE], every_row("a").to(model.device)

    model(batch).values().sum().backward()  # every row is now cached, and newer than the store
    shardinit.index_put_(table, ROW + 1, torch.tensor(7.0))
    model(batch).values()
    shardinit.init_rows_(table, ROW, **REDRAW)
    expected = torch.cat([drawn("a")[:1], torch.full((1, COLUMNS), 7.0), drawn("a")[2:] - 1])
    for _ in range(2):
        torch.testing.assert_close(model(batch).values().cpu(), expected)
        model.state_dict()  # flushes


def test_writes_and_the_optimisers_updates_both_last(on_ranks):
    on_ranks(_trained_and_written, "cpu")


@pytest.mark.gpu
def test_writes_and_the_optimisers_updates_both_last_behind_a_real_cache():
    if not torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::lxu_cache_flush", "CUDA"):
        pytest.skip("this FBGEMM is built for the CPU")
    run_gpu_ranks(1, _trained_and_written, "cuda")


def _calls(build):
    module = nn.ModuleDict({"cached": build("a"), "plain": build("b")})
    plan = plan_for(module["cached"], {"a": row_wise()}, "cached", "fused_uvm_caching")
    plan.plan |= plan_for(module["plain"], {"b": row_wise()}, "plain").plan
    model = distribute(module, seed=SEED, plan=plan)
    cached, plain = model.state_dict().values()
    first = cached.local_shards()[0].tensor[0]
    row, calls = ROW + 4 * dist.get_rank(), []

    def noting(name, method):
        return lambda: (calls.append((name, first[0].item())), method())

    (lookup,) = lookups_of(model.module["cached"])
    kernel = lookup._emb_modules[0].emb_module
    for name in ("flush", "reset_cache_states"):
        setattr(kernel, name, noting(name, getattr(kernel, name)))

    before = first[0].item()
    shardinit.index_put_(plain, row, torch.tensor(1.0))
    shardinit.index_put_(cached, row[:0], torch.tensor(1.0))
    assert not calls
    shardinit.index_put_(cached, row, torch.tensor(7.0))
    shardinit.init_rows_(cached, row, **REDRAW)
    empty_caches(model)
    assert calls == [(n, v) for v in (before, 7, before) for n in ("flush", "reset_cache_states")]

    collection = weakref.ref(model.module["cached"])
    del model, module, cached, plain
    gc.collect()
    assert collection() is None


@pytest.mark.parametrize("build", [models.bags, models.sequences])
def test_the_kernel_is_flushed_and_then_purged_before_a_write(on_ranks, build):
    on_ranks(_calls, build)


def test_a_model_that_is_not_sharded_has_no_caches_to_empty():
    with pytest.raises(ValueError, match="holds no sharded collection"):
        empty_caches(bags("a"))
