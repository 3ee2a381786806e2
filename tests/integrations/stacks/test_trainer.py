"""The Trainer trains, evaluates, saves and resumes a deferred model as it does an ordinary one."""

import os
import warnings

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import shardinit
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import (
    STEPS,
    fsdp,
    logged_losses,
    make_trainer,
    pretrained,
    tiny_llama,
    training_arguments,
    whole_state,
    with_values,
)
from tests.support.needs import needs
from tests.support.ranks import run_alone, run_ranks

pytestmark = pytest.mark.integration
needs("accelerate")

SHARDED = fsdp(state_dict_type="SHARDED_STATE_DICT")
CHECKPOINTS = {"save_strategy": "steps", "save_steps": 2}
SETUPS = {
    "ddp": {"bf16": True, **CHECKPOINTS},
    "fsdp2": fsdp() | CHECKPOINTS,
    "fsdp2_sharded": SHARDED | CHECKPOINTS,
    "fsdp2_mixed": fsdp(activation_checkpointing=True) | {"bf16": True},
    "fsdp1": fsdp(version=1, sync_module_states=False),
}


def run_job(base, folder, options, is_deferred, dtype=torch.float32, resume=None):
    arguments = training_arguments(folder, **options)
    model, dtypes = pretrained(base, is_deferred, dtype=dtype), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(
        lambda *call: dtypes.append(call[2].dtype)
    )
    trainer = make_trainer(model, arguments, is_ours=is_deferred)
    has_waited = shardinit.is_deferred(model)
    trainer.train(resume_from_checkpoint=resume)
    return {"losses": logged_losses(trainer), "dtypes": dtypes, "has_waited": has_waited}


def evaluate_then_train(base, folder, is_deferred):
    arguments = training_arguments(folder, **fsdp(activation_checkpointing=True), bf16=True)
    trainer = make_trainer(pretrained(base, is_deferred), arguments, is_ours=is_deferred)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model is already sharded")
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
    return [before, *logged_losses(trainer)]


def save(base, folder, options, is_trained):
    trainer = make_trainer(pretrained(base, True), training_arguments(folder, **options))
    if is_trained:
        trainer.train()
    trainer.save_model()
    return whole_state(trainer.model)


def from_model_init(folder):
    arguments = training_arguments(folder, **fsdp(), seed=7, max_steps=1, learning_rate=0.0)
    trainer = make_trainer(None, arguments, model_init=lambda: shardinit.defer(tiny_llama))
    trainer.train()
    assert isinstance(trainer.model.lm_head.weight, DTensor)
    return shardinit.fingerprint(trainer.model)


def with_transformers_plans(base, folder):
    arguments = training_arguments(folder)
    model = shardinit.shard(pretrained(base, True), DistributedConfig(fsdp_size=2))
    trainer = make_trainer(model, arguments)
    trainer.train()
    return logged_losses(trainer)


def already_sharded(base, folder):
    def start(**options):
        arguments = training_arguments(folder, **options)
        return make_trainer(shardinit.shard(pretrained(base, True)), arguments)

    with pytest.raises(ValueError, match=r"already sharded.*fsdp=True"):
        start()
    with pytest.warns(UserWarning, match=r"mixed precision \(bf16\), activation_checkpointing\."):
        start(**SETUPS["fsdp2_mixed"])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The model is already sharded")
        trainer = start(**fsdp())
        trainer.train()
    return logged_losses(trainer)


def ram_efficient(base, folder):
    """`accelerate launch` sets this variable, which makes transformers load on rank 0 alone."""
    arguments = training_arguments(folder, **fsdp(cpu_ram_efficient_loading=True))
    os.environ["ACCELERATE_USE_FSDP"] = "true"
    trainer = make_trainer(pretrained(base, True), arguments)
    trainer.train()
    return logged_losses(trainer)


def start_rank():
    machine.as_under_torchrun()
    machine.with_fsdp_on_the_cpu()


def two_ranks_work(base, folder):
    start_rank()
    results, scratch = {}, folder / "scratch"
    for name, options in SETUPS.items():
        dtype = torch.bfloat16 if name == "fsdp2_mixed" else torch.float32
        results[name] = [
            run_job(base, place, options, is_deferred, dtype)
            for place, is_deferred in [(folder / name, True), (scratch, False)]
        ]
    results["evaluated"] = [evaluate_then_train(base, scratch, kind) for kind in (True, False)]
    results["saved"] = {
        "untrained": save(base, folder / "untrained", fsdp(), is_trained=False),
        "full": save(base, folder / "full", fsdp(), is_trained=True),
        "sharded": save(base, folder / "sharded", SHARDED | CHECKPOINTS, is_trained=True),
    }
    results["model_init"] = from_model_init(scratch)
    results["transformers_plans"] = with_transformers_plans(base, scratch)
    results["already_sharded"] = already_sharded(base, scratch)
    results["ram_efficient"] = ram_efficient(base, scratch)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def two_ranks(base, folder):
    return run_ranks(2, two_ranks_work, base, folder, timeout=500)[0]


@pytest.mark.parametrize("name", SETUPS)
def test_the_losses_precision_and_recomputation_are_an_ordinary_models(two_ranks, name):
    ours, ordinary = two_ranks[name]
    assert len(set(ours["losses"])) == STEPS
    assert ours["losses"] == ordinary["losses"]
    assert ours["dtypes"] == ordinary["dtypes"]
    assert ours["has_waited"] == name.startswith("fsdp")


def test_the_mixed_setup_does_cast_and_recompute(two_ranks):
    assert two_ranks["fsdp2_mixed"][0]["dtypes"] == [torch.bfloat16] * 2 * STEPS


def test_evaluation_may_come_before_training(two_ranks):
    ours, ordinary = two_ranks["evaluated"]
    assert ours == ordinary


@pytest.mark.parametrize("name", ["untrained", "full", "sharded"])
def test_what_save_model_writes_opens_with_from_pretrained(two_ranks, folder, name):
    opened = pretrained(folder / name, False)
    torch.testing.assert_close(opened.state_dict(), two_ranks["saved"][name], rtol=0, atol=0)
    assert opened.config.architectures == ["LlamaForCausalLM"]
    assert (folder / name / "training_args.bin").exists()


def test_save_model_keeps_the_checkpoints_beside_it(two_ranks, folder):
    assert (folder / "sharded/checkpoint-2/trainer_state.json").exists()


def test_model_init_may_defer_and_the_seed_is_the_trainers(two_ranks):
    assert two_ranks["model_init"] == shardinit.fingerprint(with_values(tiny_llama, 7))


@pytest.mark.parametrize("name", ["transformers_plans", "already_sharded", "ram_efficient"])
def test_other_ways_to_shard_train_alike(two_ranks, name):
    assert two_ranks[name] == pytest.approx(two_ranks["fsdp2"][1]["losses"], abs=1e-4)


RESUMED = ["ddp", "fsdp2", "fsdp2_sharded"]


def resume(base, folder):
    start_rank()
    return {
        name: run_job(
            base, folder / "resumed", SETUPS[name], True, resume=str(folder / name / "checkpoint-2")
        )
        for name in RESUMED
    }


def test_a_run_stopped_on_two_ranks_resumes_on_three(two_ranks, base, folder):
    for name, resumed in run_ranks(3, resume, base, folder, timeout=500)[0].items():
        never_stopped = two_ranks[name][1]["losses"]
        assert len(resumed["dtypes"]) == STEPS - 2
        assert resumed["losses"] == pytest.approx(
            never_stopped, abs=5e-3 if name == "ddp" else 1e-4
        )


def one_process_work(base, folder):
    ours, ordinary = (run_job(base, folder, {}, kind)["losses"] for kind in (True, False))
    assert ours == ordinary

    options = {"checkpoint": base, "rules": {"model.norm.weight": "nn.init.zeros_"}}
    model = shardinit.defer(tiny_llama)
    make_trainer(model, training_arguments(folder), materialize_options=options)
    assert torch.equal(model.lm_head.weight, pretrained(base, False).lm_head.weight)
    assert not model.model.norm.weight.any()

    model = shardinit.defer(tiny_llama)
    with pytest.raises(TypeError, match="'sead'"):
        make_trainer(model, training_arguments(folder), materialize_options={"sead": 0})
    assert shardinit.is_deferred(model)

    with pytest.raises(TypeError, match=r"class Late\(TrainerMixin, Trainer\)"):
        type("Late", (transformers.Trainer, shardinit.integrations.transformers.TrainerMixin), {})


def test_one_process_trains_alike_and_takes_materializes_options(base, tmp_path):
    run_alone(one_process_work, base, tmp_path)


def with_a_model_that_has_values(base, folder):
    options = {"materialize_options": {"checkpoint": base}}
    trainer = make_trainer(tiny_llama(), training_arguments(folder, max_steps=1), **options)
    torch.testing.assert_close(whole_state(trainer.model), whole_state(pretrained(base, False)))
    trainer.train()
    trained = whole_state(trainer.model)
    trainer.create_accelerator_and_postprocess()
    trainer.evaluate()
    torch.testing.assert_close(whole_state(trainer.model), trained)


def test_a_checkpoint_is_loaded_once_into_a_model_that_has_values(base, tmp_path):
    run_alone(with_a_model_that_has_values, base, tmp_path)
