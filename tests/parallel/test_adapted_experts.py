"""peft's LoRA under `shard`: on stacked experts that are split over ranks, and added too late."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardinit
from tests.parallel import models
from tests.parallel.training import assert_same_training, batch, optimiser_for, train
from tests.support.bits import model_bytes
from tests.support.needs import needs
from tests.support.ranks import fake_rank, run_ranks

pytestmark = pytest.mark.integration
peft = needs("peft")


class Transposed(nn.Module):
    """Square, so that a wrong orientation would raise no error."""

    is_transposed = True

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(4, models.WIDTH, models.WIDTH) * 0.3)

    def forward(self, hidden_states, top_k_index, top_k_weights):
        return torch.einsum("tkio,ti,tk->to", self.up[top_k_index], hidden_states, top_k_weights)


class Wide(models.OwnMethod):
    def __init__(self):
        super().__init__(inner=8)


def lora(build, *parameters, **options):
    options = {"r": 2, "target_modules": [], "init_lora_weights": False} | options
    return peft.get_peft_model(build(), peft.LoraConfig(target_parameters=parameters, **options))


def experts(pattern, size, **more):
    return {"moe_modules": pattern, "expert_parallel_size": size} | more


mixtral = partial(
    lora, models.mixtral, "experts.gate_up_proj", "experts.down_proj", target_modules=["q_proj"]
)
PATH = "base_model.model.lm.model.layers.{*}.mlp.experts"
CASES = {
    "by path": (mixtral, experts(PATH, 2, recompute_modules="MixtralDecoderLayer")),
    "by class": (mixtral, experts("MixtralExperts", 4)),
    "no split": (mixtral, experts(PATH, 1)),
    "one expert a rank": (
        partial(lora, partial(models.Toy, Wide), "experts.up", "experts.down"),
        experts("Wide", 4),
    ),
    "transposed, with no token": (
        partial(lora, partial(models.Toy, Transposed, models.Starving), "experts.up"),
        experts("Transposed", 4),
    ),
}


def _trained(name):
    build, config = CASES[name]
    model = shardinit.defer(build)
    share = (dist.get_rank(), 4) if dist.is_initialized() else ()
    if share:
        shardinit.shard(model, config)
    shardinit.materialize(model, seed=0)
    initial = model_bytes(model)
    seen = train(model, optimiser_for(model), range(2), *share)
    return seen | {"initial": initial, "keys": set(model.state_dict())}


def _on_four_ranks():
    return {name: _trained(name) for name in CASES}


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(4, _on_four_ranks)


@pytest.mark.parametrize("name", CASES)
def test_lora_on_split_experts_trains_as_one_process(by_rank, name):
    seen, expected = [results[name] for results in by_rank], _trained(name)
    assert (seen[0]["initial"], seen[0]["keys"]) == (expected["initial"], expected["keys"])
    assert any("experts.lora_B" in key and grad.any() for key, grad in expected["grads"].items())
    assert_same_training(seen, expected)


@pytest.mark.parametrize(
    ("parameter", "message"),
    [("bias", "LoRA on 'bias'.*out of target_parameters"), ("up", "4 does not divide the 6 rows")],
)
def test_factors_that_cannot_be_split_are_refused(parameter, message):
    model = lora(partial(models.Toy, models.Stacked), f"experts.{parameter}")
    with fake_rank(0, 4), pytest.raises(shardinit.ConfigError, match=message):
        shardinit.shard(model, experts("Stacked", 4))


def test_adapters_added_after_materialize_are_refused():
    with fake_rank(0, 2):
        model = shardinit.shard(shardinit.defer(models.llama))
        shardinit.materialize(model, seed=0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        for call in (partial(shardinit.shard, model), partial(model, batch(0))):
            with pytest.raises(ValueError, match=r"q_proj\.lora_A.*Add them before shard"):
                call()
