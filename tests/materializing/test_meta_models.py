"""Models that were built on the meta device, without `defer`."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit
from shardinit import RecordingError, UninitializedError
from tests.support.bits import model_bytes
from tests.support.eager import materialized
from tests.support.models import Net, llama, on_meta, shard_llama
from tests.support.ranks import run_ranks
from tests.zoo.models import constructor


def layers():
    return nn.Sequential(
        nn.Embedding(9, 6, padding_idx=4), nn.Linear(6, 5), nn.BatchNorm1d(5), nn.LSTM(5, 3)
    )


def attention():
    return nn.TransformerEncoderLayer(8, 2, 12)


def fill(model):
    for parameter in model.parameters():
        nn.init.trunc_normal_(parameter, std=parameter.shape[0] ** -0.5)
    model.embed.weight.data[7] = 0
    model.steps = torch.arange(4.0, device=model.steps.device) / 3
    model.is_ready = True
    return model


def wrapper():
    return nn.Sequential(constructor("opt")(), nn.Linear(4, 4))


def tied_through_its_bias():
    """Its `init_weights` reaches the head's bias only through a tie."""
    return constructor("longformer")()


@pytest.mark.parametrize("build", [layers, attention, llama, tied_through_its_bias, wrapper])
def test_a_models_own_resets_give_the_values_of_its_constructor(build):
    model = on_meta(build)
    report = shardinit.materialize(model, seed=0)
    assert model_bytes(model) == model_bytes(materialized(build))
    assert {entry.source for entry in report.entries} == {"init"}


def test_a_tie_that_the_model_does_not_know_of_is_kept():
    model = on_meta(llama)
    first, second = (layer.mlp.up_proj for layer in model.model.layers)
    second.weight = first.weight
    shardinit.materialize(model, seed=0)
    assert second.weight is first.weight
    assert 0.015 < first.weight.std() < 0.025


def test_init_comes_before_init_weights():
    def ones(model):
        for tensor in (*model.parameters(), *model.buffers()):
            nn.init.ones_(tensor)

    model = on_meta(llama)
    shardinit.materialize(model, init=ones)
    assert all((parameter == 1).all() for parameter in model.parameters())


def test_init_may_assign_buffers_and_attributes():
    model = on_meta(Net)
    shardinit.materialize(model, seed=0, init=fill)
    assert model_bytes(model) == model_bytes(materialized(lambda: fill(Net())))
    assert model.is_ready


def test_init_may_freeze_but_not_tie():
    model = on_meta(Net)
    with pytest.raises(RecordingError, match=r"ties head\.weight to embed\.weight"):
        shardinit.materialize(model, init=lambda m: setattr(m.head, "weight", m.embed.weight))
    shardinit.materialize(model, seed=0, init=lambda m: fill(m).head.requires_grad_(False))
    assert [n for n, p in model.named_parameters() if not p.requires_grad] == ["head.weight"]


def test_init_goes_on_from_a_deferred_models_recipes():
    model = materialized(Net, init=lambda model: model.head.weight.mul_(2))
    assert torch.equal(model.head.weight, materialized(Net).head.weight * 2)
    assert torch.equal(model.steps, Net().steps)


def test_init_leaves_tensors_with_values_alone():
    model = on_meta(layers)
    model[1] = nn.Linear(6, 5)
    model.append(nn.LazyLinear(3))
    before = model_bytes(model[1])
    shardinit.materialize(model, seed=0)
    assert model_bytes(model[1]) == before
    assert model[4].has_uninitialized_params()


def test_what_no_reset_writes_is_listed_before_anything_is_allocated():
    model = on_meta(Net)
    model.gate = nn.Parameter(torch.empty(2**40, device="meta"))
    with pytest.raises(UninitializedError, match=r"gate \(all .*steps \(all 4.*\n.*defer"):
        shardinit.materialize(model, seed=0)
    assert model.head.weight.is_meta


def test_a_failed_call_can_be_made_again():
    model = on_meta(llama)
    with pytest.raises(ValueError, match="seed is required"):
        shardinit.materialize(model)
    shardinit.materialize(model, seed=0)
    assert model_bytes(model) == model_bytes(materialized(llama))


def test_init_may_not_change_the_models_shape():
    model = on_meta(layers)
    with pytest.raises(RecordingError, match=r"adds, removes or reshapes 4\.weight"):
        shardinit.materialize(model, seed=0, init=lambda m: m.append(nn.Linear(2, 2)))
    assert len(model) == 4


def _sharded():
    jobs = [
        (shard_llama(on_meta(llama)), None),
        (fully_shard(on_meta(layers)), None),
        (fully_shard(on_meta(Net)), fill),
    ]
    for model, init in jobs:
        shardinit.materialize(model, seed=0, init=init)
    return [model_bytes(model) for model, _ in jobs]


def test_a_sharded_model_is_initialised_on_its_global_shapes():
    expected = [model_bytes(materialized(build)) for build in (llama, layers, lambda: fill(Net()))]
    assert run_ranks(3, _sharded) == [expected] * 3
