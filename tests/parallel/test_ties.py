"""A tied embedding under torch's `parallelize_module` stays tied, or is refused."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from tests.support.bits import whole
from tests.support.ranks import fake_rank, run_ranks

TOKENS = torch.tensor([[0, 3, 5], [1, 4, 2]])
AFTERWARDS = {
    "nothing": lambda model, mesh: None,
    "shard": lambda model, mesh: shardinit.shard(model, {"sub_modules_to_wrap": "head"}, mesh=mesh),
    "fully_shard": lambda model, mesh: fully_shard(model, mesh=mesh),
}


class Tied(nn.Module):
    def __init__(self, is_tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight if is_tied else nn.Parameter(self.embed.weight.clone())

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh()).square().mean()


def same_layouts():
    embed = RowwiseParallel(input_layouts=Replicate())
    return {"embed": embed, "head": ColwiseParallel(output_layouts=Replicate())}


def _gradient(model):
    with warnings.catch_warnings(action="error"):
        shardinit.materialize(model, seed=0)
    assert model.head.weight is model.embed.weight
    model(TOKENS).backward()
    return whole(model.embed.weight.grad)


def _on_two_ranks():
    mesh = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("dp", "tp"))
    gradients = {}
    for name, wrap in AFTERWARDS.items():
        model = parallelize_module(shardinit.defer(Tied), mesh["tp"], same_layouts())
        wrap(model, mesh["dp"])
        gradients[name] = _gradient(model)
    return gradients


def test_equal_layouts_are_tied_again_and_have_the_gradient_of_one_process():
    expected = dict.fromkeys(AFTERWARDS, _gradient(shardinit.defer(Tied)))
    torch.testing.assert_close(run_ranks(2, _on_two_ranks), [expected] * 2)


@pytest.fixture
def mesh():
    with fake_rank(1, 4):
        yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


@pytest.mark.parametrize("afterwards", AFTERWARDS)
@pytest.mark.parametrize("split", [["head"], ["embed", "head"]])
def test_other_layouts_are_refused(mesh, split, afterwards):
    plan = {name: ColwiseParallel() for name in split}
    model = parallelize_module(shardinit.defer(Tied), mesh["tp"], plan)
    AFTERWARDS[afterwards](model, mesh["dp"])
    with pytest.raises(
        shardinit.RecordingError, match=r"untied embed\.weight \(.*\) and head\.weight \("
    ):
        shardinit.materialize(model, seed=0)


def test_two_units_of_the_users_are_refused(mesh):
    model = shardinit.defer(Tied)
    for module in (model.embed, model.head, model):
        fully_shard(module, mesh=mesh["dp"])
    with pytest.raises(shardinit.RecordingError, match="one FSDP unit"):
        shardinit.materialize(model, seed=0)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_tie_may_be_given_up_on_purpose_or_be_frozen(mesh, is_frozen):
    model = shardinit.defer(Tied).requires_grad_(not is_frozen)
    if not is_frozen:
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    parallelize_module(model, mesh["tp"], {"head": ColwiseParallel()})
    shardinit.materialize(model, seed=0)
    assert torch.equal(model.head.weight.to_local(), model.embed.weight[3:])


def test_equal_values_are_no_tie(mesh):
    model = parallelize_module(shardinit.defer(Tied, is_tied=False), mesh["tp"], same_layouts())
    with warnings.catch_warnings(action="error"):
        shardinit.materialize(model, seed=0)
    assert model.head.weight is not model.embed.weight
