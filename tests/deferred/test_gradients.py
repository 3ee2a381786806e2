"""What a constructor takes from a weight passes its gradient on as in one process, or raises."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils import prune

import shardinit
from tests.support.eager import materialized
from tests.support.ranks import fake_rank


class Viewing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.transposed = self.weight.t()
        self.register_buffer("corner", self.weight[1:, 2:], persistent=False)
        self.parts = {"halves": list(self.weight.chunk(2)), "wide": self.bias.expand(3, 4)}
        with torch.no_grad():
            self.untracked = self.weight[0]

    def loss(self):
        views = self.transposed, self.corner, self.parts["wide"]
        return sum(view.square().sum() for view in views)


def holding(take):
    model = nn.Linear(4, 4)
    model.taken = [take(model.weight)]
    return model


@pytest.mark.parametrize("from_file", [False, True])
def test_views_train_as_in_one_process(from_file, tmp_path):
    eager, model = Viewing(), shardinit.defer(Viewing)
    save_file(eager.state_dict(), path := tmp_path / "weights.safetensors")
    shardinit.materialize(model, seed=0, checkpoint=path if from_file else None)
    if not from_file:
        eager.load_state_dict(model.state_dict())
    for each in (eager, model):
        optimiser = torch.optim.SGD(each.parameters(), lr=0.1)
        for _ in range(3):
            optimiser.zero_grad()
            each.loss().backward()
            optimiser.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    model.zero_grad()
    (model.parts["halves"][1].sum() + model.untracked.sum()).backward()
    assert model.weight.grad.sum(1).tolist() == [0, 0, 4, 4]


@pytest.mark.parametrize("thaws_first", [False, True])
def test_a_view_of_a_frozen_weight_trains_once_that_is_thawed(thaws_first):
    def build():
        model = nn.Linear(4, 4).requires_grad_(False)
        model.transposed, model.constant = model.weight.t(), model.weight.detach()[0]
        return model.requires_grad_(thaws_first)

    eager, model = build(), materialized(build)
    assert model.transposed.requires_grad == thaws_first
    values = copy.deepcopy(model.state_dict())
    for each in (eager, model):
        each.requires_grad_().load_state_dict(values)
        (each.transposed[0].sum() + each.constant.sum() + each(torch.ones(4)).sum()).backward()
    assert model.weight.grad[0].tolist() == [2, 1, 1, 1]
    assert torch.equal(model.weight.grad, eager.weight.grad)


def test_a_plain_tensor_that_asks_for_a_gradient_gets_it():
    def build():
        model = nn.Linear(4, 4).requires_grad_(False)
        model.register_buffer("scale", torch.ones(2, requires_grad=True))
        model.row = model.weight[0].requires_grad_()
        return model

    for model in (build(), materialized(build)):
        (model.scale.sum() + model.row.sum()).backward()
        assert (model.scale.grad.tolist(), model.row.grad.tolist()) == ([1] * 2, [1] * 4)


@pytest.mark.parametrize("take", [lambda w: w * 2, lambda w: w.clone()[0], lambda w: w.double()])
def test_a_computed_tensor_has_its_values_and_refuses_a_backward_pass(take):
    model = materialized(lambda: holding(take))
    assert torch.equal(model.taken[0], take(model.weight))
    with pytest.raises(shardinit.RecordingError, match=r"taken\.0 was computed from a weight"):
        model.taken[0].sum().backward()
    advised = materialized(lambda: holding(lambda weight: take(weight.detach())))
    frozen = materialized(lambda: holding(take).requires_grad_(False))
    assert not advised.taken[0].requires_grad
    assert not frozen.taken[0].requires_grad


@pytest.mark.parametrize("take", [torch.t, lambda weight: weight.data[1:], nn.Parameter])
def test_a_view_of_a_sharded_weight_is_refused(take):
    def sharded(take):
        model = shardinit.defer(holding, take)
        if isinstance(model.taken[0], nn.Parameter):
            model.taken = nn.ParameterList(model.taken)
        return shardinit.shard(model)

    with fake_rank(0, 1):
        with pytest.raises(shardinit.RecordingError, match=r"taken\.0 \(of weight\)"):
            shardinit.materialize(sharded(take), seed=0)
        shardinit.materialize(sharded(lambda weight: take(weight.detach().clone())), seed=0)


def test_a_view_of_a_frozen_shard_is_refused_only_if_their_values_differ():
    def sharded():
        return shardinit.shard(shardinit.defer(holding, torch.t).requires_grad_(False))

    with fake_rank(0, 1):
        shardinit.materialize(model := sharded(), seed=0)
        assert torch.equal(model.taken[0], model.weight.to_local().t())
        with pytest.raises(shardinit.RecordingError, match=r"taken\.0 \(of weight\)"):
            shardinit.materialize(sharded(), seed=0, rules={"weight": "nn.init.zeros_"})


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, lambda m: prune.identity(m, "weight")]
)
def test_a_weight_that_a_hook_computes_again_is_left_alone(wrap):
    def build():
        return wrap(nn.Linear(4, 4))

    model = copy.deepcopy(materialized(build))
    model(torch.ones(4)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    with fake_rank(0, 1):
        shardinit.materialize(shardinit.shard(shardinit.defer(build)), seed=0)
