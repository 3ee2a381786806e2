"""TRL's `SFTTrainer` takes a deferred model, also with `peft_config`."""

import pytest
import torch

import shardinit
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import (
    STEPS,
    TOKENS,
    fsdp,
    logged_losses,
    make_trainer,
    pretrained,
    training_arguments,
    whole_state,
    with_values,
)
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration
trl, peft, datasets = needs("trl"), needs("peft"), needs("datasets")

from tests.integrations.stacks.trl_jobs import lora, make_tokenizer  # noqa: E402

CHECKPOINTS = {"save_strategy": "steps", "save_steps": 2}
SETUPS = {
    "ddp_lora": ({}, True),
    "fsdp2": (fsdp(), False),
    "fsdp2_lora": (fsdp(state_dict_type="SHARDED_STATE_DICT") | CHECKPOINTS, True),
}


def sft_trainer(model, folder, options, **more):
    machine.without_telemetry()
    arguments = training_arguments(folder, trl.SFTConfig, **{"bf16": False, "seed": 9} | options)
    return make_trainer(
        model,
        arguments,
        trl.SFTTrainer,
        is_ours=shardinit.is_deferred(model),
        train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
        eval_dataset=None,
        processing_class=make_tokenizer(),
        **more,
    )


def run_job(base, folder, options, has_lora, is_deferred, resume=None):
    config = lora() if has_lora else None
    trainer = sft_trainer(pretrained(base, is_deferred), folder, options, peft_config=config)
    if has_lora and not is_deferred:  # torch's generator drew its adapter
        twin = with_values(lambda: peft.get_peft_model(pretrained(base, False), lora()), seed=9)
        drawn = {name: value for name, value in twin.state_dict().items() if "lora_A" in name}
        trainer.model.load_state_dict(drawn, strict=False)
    trainer.train(resume_from_checkpoint=resume)
    if is_deferred:
        trainer.save_model()
    return logged_losses(trainer), whole_state(trainer.model)


def two_ranks_work(base, folder):
    machine.as_under_torchrun()
    machine.with_fsdp_on_the_cpu()
    results = {
        name: [
            run_job(base, folder / name, *setup, is_deferred=True),
            run_job(base, folder / "scratch", *setup, is_deferred=False),
        ]
        for name, setup in SETUPS.items()
    }
    checkpoint = str(folder / "fsdp2_lora/checkpoint-2")
    results["resumed"] = run_job(base, folder / "again", *SETUPS["fsdp2_lora"], True, checkpoint)
    with pytest.raises(ValueError, match="before you shard it"):
        sft_trainer(shardinit.shard(pretrained(base, True)), folder, fsdp(), peft_config=lora())
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trl")


@pytest.fixture(scope="module")
def results(base, folder):
    return run_ranks(2, two_ranks_work, base, folder, timeout=500)[0]


@pytest.mark.parametrize("name", SETUPS)
def test_the_losses_and_weights_are_an_ordinary_models(results, name):
    (losses, weights), (ordinary_losses, ordinary_weights) = results[name]
    assert len(set(losses)) == STEPS
    assert losses == ordinary_losses
    torch.testing.assert_close(weights, ordinary_weights, rtol=0, atol=0)


def test_a_resumed_adapter_is_one_that_never_stopped(results):
    torch.testing.assert_close(results["resumed"], results["fsdp2_lora"][1])


@pytest.mark.parametrize("name", ["ddp_lora", "fsdp2_lora"])
def test_the_saved_adapter_opens_with_peft(results, base, folder, name):
    opened = peft.PeftModel.from_pretrained(pretrained(base, False), folder / name)
    torch.testing.assert_close(opened.state_dict(), results[name][0][1], rtol=0, atol=0)
