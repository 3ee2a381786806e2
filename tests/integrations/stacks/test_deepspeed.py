"""ZeRO-3 partitions a deferred model a module at a time, and trains it as an ordinary one."""

import importlib.util
import os

import pytest
import torch
from torch import nn

import shardinit
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import (
    STEPS,
    logged_losses,
    make_trainer,
    my_batch,
    pretrained,
    tiny_llama,
    training_arguments,
    with_values,
)
from tests.support.memory import MiB, peak_growth
from tests.support.needs import missing
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration

ZERO3 = {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 3}}


def materialize(*arguments, **options):
    return shardinit.integrations.deepspeed.materialize(*arguments, **options)


def losses(model, config):
    import deepspeed

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    result = []
    for step in range(STEPS):
        loss = engine(my_batch(step), labels=my_batch(step)).loss
        engine.backward(loss)
        engine.step()
        result.append(loss.item())
    return result


def check_memory():
    model = shardinit.defer(lambda: nn.Sequential(*(nn.Linear(2048, 1024) for _ in range(16))))
    machine.with_prompt_frees()
    with peak_growth() as growth:
        materialize(model, ZERO3, seed=0)
    assert growth.bytes < 110 * MiB, growth  # the whole model takes 128


def check_kept_in_float32():
    import deepspeed

    def build():
        model = tiny_llama()
        model._keep_in_fp32_modules_strict = {"up_proj"}
        return model

    model = materialize(shardinit.defer(build), ZERO3 | {"bf16": {"enabled": True}}, seed=5)
    mlp, exact = model.model.layers[0].mlp, with_values(build, 5).model.layers[0].mlp
    assert mlp.down_proj.weight.dtype == torch.bfloat16
    with deepspeed.zero.GatheredParameters([mlp.up_proj.weight]):
        torch.testing.assert_close(mlp.up_proj.weight.data, exact.up_proj.weight, rtol=0, atol=0)

    offload = {"stage": 3, "offload_param": {"device": "cpu"}}
    config = ZERO3 | {"bf16": {"enabled": True}, "zero_optimization": offload}
    with pytest.raises(ValueError, match=r"up_proj\.weight in float32.*model\.to\(torch\.bfloat16"):
        materialize(model := shardinit.defer(build), config, seed=5)
    materialize(model.to(torch.bfloat16), config, seed=5)
    assert model.model.layers[0].mlp.up_proj.weight.ds_shape == (50, 32)


def check_refusals():
    model = shardinit.defer(tiny_llama)
    with pytest.raises(ValueError, match="stage 2 keeps the parameters whole"):
        materialize(model, ZERO3 | {"zero_optimization": {"stage": 2}}, seed=0)
    with pytest.raises(ValueError, match="seed is required"):
        materialize(model, ZERO3)
    assert all(parameter.is_meta for parameter in model.parameters())
    for other in (tiny_llama(), shardinit.shard(model)):
        with pytest.raises(ValueError, match="must come from shardinit"):
            materialize(other, ZERO3, seed=0)


def check_an_engine_is_saved_as_its_model(folder):
    import deepspeed

    model = with_values(tiny_llama, 5)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    config = ZERO3 | {"zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(my_batch(0), labels=my_batch(0)).loss)
    engine.step()
    shardinit.save(engine, folder)
    opened = type(model).from_pretrained(folder)
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)


def in_the_trainer(base, folder, is_deferred):
    config = ZERO3 | {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto"}
    arguments = training_arguments(folder, deepspeed=config, use_cpu=False, optim="adamw_torch")
    trainer = make_trainer(pretrained(base, is_deferred), arguments, is_ours=is_deferred)
    assert trainer.model.lm_head.weight.ds_shape == (101, 32)
    trainer.train()
    return logged_losses(trainer)


def work(base, folder):
    machine.as_under_torchrun()
    machine.without_compiled_collectives()
    results = {}
    for name, config in {"float32": ZERO3, "bf16": ZERO3 | {"bf16": {"enabled": True}}}.items():
        model = materialize(shardinit.defer(tiny_llama), config, seed=5)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert not shardinit.is_deferred(model)
        results[name] = losses(model, config), losses(with_values(tiny_llama, 5), config)
    loaded = materialize(shardinit.defer(tiny_llama), ZERO3, checkpoint=base)
    results["checkpoint"] = losses(loaded, ZERO3), losses(pretrained(base, False), ZERO3)
    loaded = materialize(tiny_llama(), ZERO3, checkpoint=base)
    results["had_values"] = losses(loaded, ZERO3), results["checkpoint"][1]
    check_kept_in_float32()
    check_refusals()
    check_an_engine_is_saved_as_its_model(folder / "saved")
    check_memory()
    results["trainer"] = [in_the_trainer(base, folder, kind) for kind in (True, False)]
    assert os.environ["ACCELERATE_USE_DEEPSPEED"] == "true"
    return results


@pytest.fixture(scope="module")
def results(base, tmp_path_factory):
    if importlib.util.find_spec("deepspeed") is None:  # only the ranks import it: it patches torch
        missing("needs deepspeed, which is not installed")
    return run_ranks(2, work, base, tmp_path_factory.mktemp("deepspeed"), timeout=500)[1]


@pytest.mark.parametrize("name", ["float32", "bf16", "checkpoint", "had_values", "trainer"])
def test_the_losses_are_an_ordinary_models(results, name):
    ours, ordinary = results[name]
    assert len(set(ours)) == STEPS
    assert ours == ordinary
