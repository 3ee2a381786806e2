"""Real ranks gather the bytes of the unsharded model, and train it."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from shardinit import RecordingError
from tests.checks.collectives import count_collectives
from tests.support.bits import model_bytes
from tests.support.eager import materialized
from tests.support.models import Net, llama, shard_llama
from tests.support.ranks import run_ranks

TOKENS = torch.arange(24).view(2, 12)


def awkward():
    """The tensors that hand-written initialisation gets wrong."""
    model = nn.Module()
    model.twins = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
    model.tables = nn.ModuleList(nn.Embedding(13, 4, padding_idx=k) for k in (0, 6, 12))
    model.few_rows = nn.ModuleList(nn.Linear(3, rows) for rows in (2, 5))
    model.normed = nn.utils.parametrizations.weight_norm(nn.Linear(6, 7))
    model.eye = nn.Parameter(nn.init.eye_(torch.empty(6, 9)))
    model.orthogonal = nn.Parameter(nn.init.orthogonal_(torch.empty(7, 5)))
    model.qkv = nn.Parameter(torch.empty(15, 8))
    for part, std in zip(model.qkv.data.split([7, 4, 4]), (0.01, 1, 100), strict=True):
        part.normal_(std=std)
    return model


def _tensor_parallel(model, mesh):
    styles = {
        "up_proj": ColwiseParallel,
        "gate_proj": ColwiseParallel,
        "down_proj": RowwiseParallel,
    }
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, {name: style() for name, style in styles.items()})
    return model


def _layouts():
    size = dist.get_world_size()
    layouts = {
        "fsdp": shard_llama,
        "offload": functools.partial(shard_llama, offload_policy=CPUOffloadPolicy(False)),
    }
    if size == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        layouts |= {
            "hsdp": functools.partial(shard_llama, mesh=mesh),
            "sub-mesh": functools.partial(shard_llama, mesh=mesh["tp"]),
            "columns": functools.partial(
                shard_llama, shard_placement_fn=lambda p: Shard(int(p.shape[1:] == (32,)))
            ),
            "tp": lambda model: _tensor_parallel(model, init_device_mesh("cpu", (4,))),
            "tp+fsdp": lambda m: shard_llama(_tensor_parallel(m, mesh["tp"]), mesh=mesh["dp"]),
        }
    return layouts


def _losses(model, optimizer):
    losses = []
    for _ in range(3):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def _materialize_in_each_layout():
    torch.manual_seed(dist.get_rank())
    found = {}
    for name, shard in _layouts().items():
        model = shard(shardinit.defer(llama))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
        shardinit.materialize(model, seed=0)
        found[name] = model_bytes(model), shardinit.fingerprint(model), shardinit.audit(model)
        if name != "tp":  # torch cannot run a tensor-parallel layer that splits unevenly
            found[name] += (_losses(model, optimizer),)
    model = fully_shard(shardinit.defer(awkward))
    shardinit.materialize(model, seed=0)
    return found, model_bytes(model)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_every_layout_has_the_unsharded_bytes_and_trains_alike(world_size):
    model = materialized(llama)
    expected = [model_bytes(model), shardinit.fingerprint(model), []]
    losses = _losses(model, torch.optim.SGD(model.parameters(), lr=0.5))
    assert losses[2] < losses[0] - 0.1
    for layouts, others in run_ranks(world_size, _materialize_in_each_layout):
        assert others == model_bytes(materialized(awkward))
        for name, found in layouts.items():
            assert list(found[:3]) == expected, name
            assert all(theirs == pytest.approx(losses, rel=1e-5) for theirs in found[3:]), name


def test_the_awkward_tensors_are_right():
    model = materialized(awkward)
    assert not torch.equal(model.twins[0].weight, model.twins[1].weight)
    for table in model.tables:
        assert (table.weight == 0).all(1).nonzero().tolist() == [[table.padding_idx]]
    assert torch.equal(model.eye, torch.eye(6, 9))
    for part, std in zip(model.qkv.split([7, 4, 4]), (0.01, 1, 100), strict=True):
        assert std / 2 < part.std() < std * 2


def _error(call):
    try:
        call()
    except Exception as error:
        return type(error), str(error)
    return None


def _disagree():
    rank = dist.get_rank()

    def attempt(build, **options):
        model = fully_shard(shardinit.defer(build))
        error = _error(lambda: shardinit.materialize(model, **options))
        assert all(parameter.is_meta for parameter in model.parameters())
        return error

    def constant(value):
        return lambda: nn.ParameterDict({"fine": torch.ones(4), "w": value()})

    random.seed(rank)
    numpy_draw = lambda: torch.from_numpy(np.random.default_rng(rank).random(6))  # noqa: E731
    errors = {
        "seed": attempt(Net, seed=rank // 2),
        "no seed": attempt(Net, seed=None if rank == 1 else 0),
        "python": attempt(constant(lambda: torch.full((4,), random.random()))),
        "numpy": attempt(constant(lambda: numpy_draw().float())),
        "std": attempt(constant(lambda: torch.randn(4) * (1 + rank)), seed=0),
        "rule": attempt(Net, seed=0, rules={"head": "zeros_"} if rank else {}),
    }
    plain = shardinit.defer(Net)
    errors["plain"] = _error(
        lambda: shardinit.materialize(plain, seed=rank, process_group=dist.group.WORLD)
    )
    partial = nn.Module()
    mesh = init_device_mesh("cpu", (3,))
    local = torch.empty(4, device="meta")
    partial.w = nn.Parameter(DTensor.from_local(local, mesh, [Partial()], run_check=False))
    errors["partial"] = _error(lambda: shardinit.materialize(partial, rules={"w": "ones_"}))
    return errors


def test_ranks_that_disagree_all_get_the_same_error():
    errors, *others = run_ranks(3, _disagree)
    assert others == [errors] * 2
    for case, (kind, text) in {
        "seed": (RecordingError, "disagree on the seed: rank 0 has 0, rank 2 has 1."),
        "no seed": (ValueError, "seed is required"),
        "python": (RecordingError, "1 of the model's tensors: w (ranks 0 and 1)"),
        "numpy": (RecordingError, "NumPy's generator"),
        "std": (RecordingError, ": w (ranks"),
        "rule": (RecordingError, "head.weight"),
        "plain": (RecordingError, "disagree on the seed"),
        "partial": (ValueError, "Partial"),
    }.items():
        assert errors[case][0] is kind, case
        assert text in errors[case][1], case


def _pipeline_stage():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    model = shardinit.defer(Net)
    if mesh["pp"].get_local_rank() == 0:
        model.layers[1] = model.head = None
    else:
        model.embed = model.layers[0] = None
    shardinit.materialize(
        fully_shard(model, mesh=mesh["dp"]), seed=0, process_group=dist.group.WORLD
    )
    return model_bytes(model)


def test_pipeline_stages_add_up_to_the_whole():
    first, _, last, _ = run_ranks(4, _pipeline_stage)
    assert first.keys() & last.keys() == {"steps"}
    assert first | last == model_bytes(materialized(Net))


def _collectives_by_depth():
    counts = []
    for depth in (1, 20):
        model = fully_shard(shardinit.defer(Net, depth))
        counts.append(count_collectives(functools.partial(shardinit.materialize, model, seed=0)))
    return counts


def test_the_number_of_collectives_does_not_grow_with_the_model():
    assert run_ranks(2, _collectives_by_depth) == [[3, 3]] * 2
