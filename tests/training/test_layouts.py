"""On real ranks: the same layout goes on bit for bit, and any other gets the same state."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardinit
from shardinit import CheckpointError, Checkpoints
from tests.support.bits import model_bytes
from tests.support.ranks import run_ranks
from tests.training.runs import Box, Noisy, as_bytes, assert_resumes_exactly, job, state_of


def ddp(model):
    shardinit.materialize(model, seed=0)
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)


def hsdp(model):
    shape = 2, dist.get_world_size() // 2
    return fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")))


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    parallelize_module(model.body[0], mesh, ColwiseParallel(), src_data_rank=None)
    return model


def offloaded(model):
    return fully_shard(model, offload_policy=CPUOffloadPolicy(pin_memory=False))


def zero(model):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.05)


class LocalMomentum(torch.optim.Optimizer):
    """Keeps its state as plain shards, which no other layout could use."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        with torch.no_grad():
            for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                self.state[p]["sum"] = self.state[p].get("sum", 0) + p.grad.to_local()
                p.to_local().sub_(self.state[p]["sum"], alpha=0.1)


class UnreducedSum(torch.optim.Optimizer):
    """Keeps a sum that each rank has only its own share of."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        with torch.no_grad():
            for p in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                state, total = self.state[p], p.grad.abs().sum()
                state["sum"] = state["sum"] + total if state else total
                assert state["sum"].placements[0].is_partial()
                p.sub_(p.grad / (1 + state["sum"].full_tensor()))


def _sharded_state_of_each_stage(folder):
    """Each rank is a stage with a mesh of its own, and the same names in `state`."""
    rank = dist.get_rank()
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))["shard"]

    def boxes(value):
        def sharded():
            return distribute_tensor(torch.full((3,), float(value)), mesh, [Shard(0)])

        return {"same keys": Box([sharded()]), "other keys": Box({rank: sharded()})}

    model = nn.ModuleDict({str(rank): nn.Linear(1, 1)})
    with Checkpoints(folder, [model], saved := boxes(1 + rank)) as run:
        run.save(1)
    with Checkpoints(folder, [model], restored := boxes(0)) as run:
        run.resume()
    for name in saved:
        assert as_bytes(restored[name].value) == as_bytes(saved[name].value)


def stages(parts):
    """The parts of one model that this rank holds, with their names in the whole."""
    result = []
    for part in parts:
        result.append(stage := shardinit.defer(Noisy))
        for name in {"embed", "head", "body", "unused"} - set(part):
            setattr(stage, name, None)
    return result


def _staged(folder, parts, stop):
    held = stages(parts)
    whole = nn.ModuleDict({n: module for s in held for n, module in s.named_children()})
    optimizer = torch.optim.AdamW(whole.parameters())
    with Checkpoints(folder, held, {"optimizer": optimizer}) as run:
        for step in range(run.resume(seed=0), stop):
            sum(p.sin().sum() for p in whole.parameters()).backward()
            optimizer.step()
            run.save(step + 1)
    return state_of(whole, optimizer)


def _on_two(root):
    rank = dist.get_rank()
    saved = assert_resumes_exactly(root / "fsdp", 1, 2, lay_out=fully_shard)
    assert_resumes_exactly(root / "hsdp", 1, 2, lay_out=hsdp)
    by_zero = assert_resumes_exactly(root / "zero", 1, 2, lay_out=ddp, make=zero)
    local = {"make": lambda model: LocalMomentum(model.parameters())}
    assert_resumes_exactly(root / "local", 1, 2, lay_out=fully_shard, **local)
    with pytest.raises(CheckpointError, match="had another layout"):
        job(root / "local/stopped", 2, lay_out=hsdp, **local)

    partial = {"make": lambda model: UnreducedSum(model.parameters())}
    assert_resumes_exactly(root / "partial", 1, 2, lay_out=fully_shard, **partial)
    factored = {"make": lambda model: torch.optim.Adafactor(model.parameters())}
    state = assert_resumes_exactly(root / "factored", 1, 2, lay_out=ddp, **factored)
    _, sharded = job(root / "factored/stopped", 2, lay_out=fully_shard, **factored)
    assert sharded["moments"] == state["moments"]
    _sharded_state_of_each_stage(root / "meshes")

    job(root / "data", 1, lay_out=fully_shard, more={"data": Box(rank), "same": Box(7)})
    job(root / "data", 1, lay_out=hsdp, more={"data": (data := Box())})
    assert data.value == rank

    model = nn.Linear(3, 5)
    with Checkpoints(root / "apart", model, {}) as run:  # each rank has drawn its own weights
        run.save(1)
        with pytest.raises(CheckpointError, match="different tensors"):
            run.save(2)
        assert run.latest is None
    average = fully_shard(copy.deepcopy(model))
    with Checkpoints(root / "average", fully_shard(model), {"average": average}) as run:
        run.save(1, blocking=True)

    parts = [["embed", "head"], ["unused"]] if rank == 0 else [["body"]]
    staged = _staged(root / "stages", parts, 2)
    assert _staged(root / "stages", parts, 2) == staged
    return saved, by_zero, model_bytes(average), staged


def _on_three(root):
    states = [
        job(root / "fsdp/stopped", 2, lay_out=lay_out)[1]
        for lay_out in (fully_shard, tensor_parallel, offloaded, ddp)
    ]
    draws = torch.rand(1).item(), np.random.rand(), random.random()
    with_data = functools.partial(job, root / "data", 1, lay_out=fully_shard)
    more = {"data": Box(), "same": Box()}
    with pytest.raises(CheckpointError, match=r"Resume on 2 ranks.*skip=\['data'\]"):
        with_data(more=more)
    with_data(more=more, resume={"skip": "data"})
    assert [box.value for box in more.values()] == [None, 7]
    model, average = fully_shard(nn.Linear(3, 5)), fully_shard(nn.Linear(3, 5))
    with Checkpoints(root / "average", model, {"average": average}) as run:
        run.resume()
    by_zero = job(root / "zero/stopped", 2, lay_out=fully_shard)[1]
    return states, draws, by_zero, model_bytes(average)


def test_a_run_goes_from_two_ranks_to_three_and_to_one_process(tmp_path):
    saved, by_zero, averages, staged = zip(*run_ranks(2, _on_two, tmp_path), strict=True)
    assert saved[0]["model"]["body.1.running_mean"] != saved[1]["model"]["body.1.running_mean"]
    states, draws, from_zero, restored = zip(*run_ranks(3, _on_three, tmp_path), strict=True)
    assert all(state == saved[0] for each in states for state in each)
    assert len({draw for each in draws for draw in each}) == 9
    assert by_zero[0]["moments"].keys().isdisjoint(by_zero[1]["moments"])
    assert from_zero[0]["moments"] == by_zero[0]["moments"] | by_zero[1]["moments"]
    assert restored[0] == averages[0]
    assert job(tmp_path / "fsdp/stopped", 2) == (2, saved[0])
    whole = _staged(tmp_path / "stages", [["embed", "head", "body", "unused"]], 2)
    for key in ("model", "moments"):
        assert whole[key] == staged[0][key] | staged[1][key]
