"""On real ranks: the user's own meshes, resuming at another layout, and clipping."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from tests.parallel import models
from tests.parallel.training import assert_same_training, optimiser_for, train, train_alone
from tests.support.bits import model_bytes, whole
from tests.support.ranks import run_ranks

EXPERTS = {"moe_modules": "layers.{*}.experts", "expert_parallel_size": 2}
NORM_TYPES = [2, 1, 3.5, math.inf]


def _construct():
    model = models.Toy(models.Undivided, models.OddBlock, depth=2)
    for layer in model.layers:  # tensor parallelism needs an even split
        layer.up, layer.down = nn.Linear(models.WIDTH, 6), nn.Linear(6, models.WIDTH)
    return model


def build(config=None, before=lambda model: None, **options):
    model = shardinit.defer(_construct)
    before(model)
    if config is not None:
        shardinit.shard(model, config, **options)
    shardinit.materialize(model, seed=0)
    return model


def _in_own_meshes():
    config = EXPERTS | {"ignored_modules": ["side", "layers.1.up"], "recompute_modules": "Block"}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def split(model):
        for layer in model.layers:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(layer, mesh["tp"], plan)

    tensor_parallel = build(config, split, mesh=mesh["dp"])
    # The other pair of ranks stands for another pipeline stage, whose groups are not ours.
    grouped = build(config | {"sharding_size": 1}, process_group=mesh["dp"].get_group())
    hybrid = build(config, mesh=mesh)
    pair = mesh["dp"].get_local_rank(), 2
    return {
        name: {"initial": model_bytes(model)} | train(model, optimiser_for(model), range(3), *share)
        for name, model, share in [
            ("tensor parallel", tensor_parallel, pair),
            ("process group", grouped, pair),
            ("two axes", hybrid, (dist.get_rank(), 4)),
        ]
    }


def _resumed(folder, step, config):
    """Load what the step before saved, train one step, and save."""
    model = build(config)
    optimiser = optimiser_for(model)
    if step:
        state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
        dcp.load(state, checkpoint_id=folder / str(step - 1))
        set_state_dict(
            model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"]
        )
    seen = train(model, optimiser, [step], dist.get_rank(), dist.get_world_size())
    state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
    dcp.save(state, checkpoint_id=folder / str(step))
    return seen["parameters"]


def _gradients():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in [(2, 3), (5, 4), (3,), (4,), (6,)]]


def _clipped(norm_type, poison=False, **options):
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
    few, tiled, copied, summed, plain = _gradients()
    if poison:
        few[1, 0] = math.nan
    grads = [
        distribute_tensor(few, line, [Shard(0)]),  # two ranks hold nothing
        distribute_tensor(tiled, grid, [Shard(1), Shard(0)]),
        distribute_tensor(copied, grid, [Replicate(), Shard(0)]),
        DTensor.from_local(summed / 4, line, [Partial()]),
        plain,
    ]
    parameters = [nn.Parameter(grad.clone()) for grad in grads]
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad
    try:
        norm = shardinit.clip_grad_norm_(iter(parameters), 0.5, norm_type, **options)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return norm, [whole(parameter.grad) for parameter in parameters]


def _on_four_ranks(folder):
    stage = nn.Parameter(torch.zeros(2))
    stage.grad = torch.full((2,), float(dist.get_rank()))
    layouts = [
        EXPERTS | {"ignored_modules": "side", "recompute_modules": "Block"},
        {"sharding_size": 2, "moe_modules": "layers.{*}.experts"},
        EXPERTS | {"reshard_local_experts": False, "offload_to_cpu": True},
        EXPERTS,
    ]
    return {
        "meshes": _in_own_meshes(),
        "resumed": [_resumed(folder, step, config) for step, config in enumerate(layouts)][-1],
        "clipped": {p: _clipped(p, foreach=p == 2) for p in NORM_TYPES},
        "errors": [_clipped(math.inf, poison=True, error_if_nonfinite=True), _clipped(0)],
        "stages": shardinit.clip_grad_norm_(stage, 1.0, pipeline_group=dist.group.WORLD),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def by_rank(folder):
    return run_ranks(4, _on_four_ranks, folder)


@pytest.mark.parametrize("name", ["tensor parallel", "process group", "two axes"])
def test_training_inside_the_users_mesh(by_rank, name):
    seen = [results["meshes"][name] for results in by_rank]
    assert all(one["initial"] == model_bytes(build()) for one in seen)
    assert_same_training(seen, train_alone(build()))


def test_model_and_optimiser_resume_at_other_layouts(by_rank, folder):
    assert_close = partial(torch.testing.assert_close, atol=2e-5, rtol=2e-4)
    assert_close(by_rank[3]["resumed"], train_alone(build(), range(4))["parameters"])
    on_two_ranks = run_ranks(2, _resumed, folder, 4, EXPERTS)
    assert_close(on_two_ranks[1], train_alone(build(), range(5))["parameters"])


@pytest.mark.parametrize("norm_type", NORM_TYPES)
def test_clipping_on_several_meshes_is_torchs_on_whole_tensors(by_rank, norm_type):
    parameters = [nn.Parameter(torch.zeros_like(grad)) for grad in _gradients()]
    for parameter, grad in zip(parameters, _gradients(), strict=True):
        parameter.grad = grad
    norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5, norm_type)
    for results in by_rank:
        expected = norm, [parameter.grad for parameter in parameters]
        torch.testing.assert_close(results["clipped"][norm_type], expected)


def test_every_rank_sees_a_nan_that_one_rank_holds(by_rank):
    for non_finite, bad_order in (results["errors"] for results in by_rank):
        assert "non-finite" in non_finite
        assert "must be positive" in bad_order


def test_pipeline_stages_share_one_norm(by_rank):
    assert [results["stages"].item() for results in by_rank] == [pytest.approx(28**0.5)] * 4


def test_clipping_needs_no_process_group():
    parameter = nn.Parameter(torch.zeros(2))
    parameter.grad = torch.tensor([3.0, 4.0])
    assert shardinit.clip_grad_norm_(parameter, 1.0) == 5
    torch.testing.assert_close(parameter.grad, torch.tensor([0.6, 0.8]))
