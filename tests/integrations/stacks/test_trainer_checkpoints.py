"""A resumed Trainer ends with the weights of one that never stopped, where a plain one fails."""

import shutil

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardinit
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import (
    STEPS,
    fsdp,
    make_trainer,
    tiny_llama,
    training_arguments,
    whole_state,
    with_values,
)
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration
needs("accelerate")
needs("peft")

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
TEXT = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 64}
SHARDED = fsdp(state_dict_type="SHARDED_STATE_DICT")
RECOMPUTED = fsdp(state_dict_type="SHARDED_STATE_DICT", activation_checkpointing=True)
DDP = {"ddp_find_unused_parameters": True}
# The highest loss counts as the best, so that it is not the last.
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "greater_is_better": True,
}


def mixtral():
    config = transformers.MixtralConfig(**TEXT, num_local_experts=2, attention_dropout=0.2)
    return transformers.MixtralForCausalLM(config)


def llava():
    """Its keys are renamed, and text alone leaves its tower unused."""
    tower = transformers.CLIPVisionConfig(
        **SIZES, num_attention_heads=2, image_size=8, patch_size=4
    )
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=transformers.LlamaConfig(**TEXT), image_token_index=63
    )
    return transformers.LlavaForConditionalGeneration(config)


def with_lora(build=tiny_llama):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(build(), config)


def with_lora_and_a_norm():
    model = with_lora()
    model.get_base_model().model.norm.requires_grad_()
    return model


def with_an_added_head():
    """`save` refuses it, since `from_pretrained` would drop the head."""
    model = mixtral()
    model.scorer = nn.Linear(16, 2)
    return model


class WithComplexState(torch.optim.SGD):
    """safetensors cannot hold its state dict."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.1, momentum=0.9)
        for group in self.param_groups:
            group["phase"] = torch.ones(2, dtype=torch.complex128)


JOBS = {
    "fused_keys": (mixtral, DDP),
    "renamed_keys": (llava, DDP),
    "lora_on_renamed_keys": (lambda: with_lora(llava), DDP),
    "a_weight_beside_lora": (with_lora_and_a_norm, DDP),
    "an_added_head": (with_an_added_head, DDP),
    "fsdp2_unused_tower": (llava, fsdp()),
    "fsdp2_sharded_unused_tower": (llava, SHARDED),
    "fsdp2_sharded_fused_keys": (mixtral, SHARDED | {"bf16": True}),
    "fsdp2_sharded_added_head": (with_an_added_head, SHARDED),
    "fsdp2_recomputed_lora": (with_lora, RECOMPUTED),
}
PLAIN_JOBS = {
    "fused_keys": (mixtral, DDP),
    "fsdp2": (tiny_llama, fsdp()),
    "fsdp2_sharded": (tiny_llama, SHARDED),
    "fsdp2_recomputed_lora": (with_lora, RECOMPUTED),
}
BEST_JOBS = ["fused_keys", "fsdp2_unused_tower", "fsdp2_recomputed_lora"]


class KeepsWeights(transformers.TrainerCallback):
    def __init__(self):
        self.saved, self.steps = {}, 0

    def on_step_end(self, *args, **kwargs):
        self.steps += 1

    def on_save(self, args, state, control, model, **kwargs):
        self.saved[state.global_step] = whole_state(model)


def train(build, options, folder, resume=None, *, is_ours=True, **more):
    """Return the last weights, and those at each checkpoint."""
    arguments = training_arguments(folder, seed=0, save_strategy="steps", save_steps=2, **options)
    model, kept = shardinit.defer(build) if is_ours else with_values(build, 0), KeepsWeights()
    trainer = make_trainer(model, arguments, is_ours=is_ours, callbacks=[kept], **more)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    assert kept.steps == (STEPS - 2 if resume else STEPS)
    dist.barrier()
    return whole_state(trainer.model), kept.saved


def with_and_without_a_stop(build, options, folder, **first):
    never_stopped, _ = train(build, options, folder, **first)
    resumed, _ = train(build, options, folder, folder / "checkpoint-2")  # rewrites the last one
    return resumed, never_stopped


def with_another_optimiser(folder):
    options, checkpoint = SHARDED | {"optim": "sgd"}, folder / "checkpoint-2"
    train(tiny_llama, SHARDED, folder)
    with pytest.raises(shardinit.CheckpointError, match=r"(?s)AdamW.*move .*optimizer_shardinit"):
        train(tiny_llama, options, folder, checkpoint)
    if dist.get_rank() == 0:
        shutil.move(checkpoint / "optimizer_shardinit", folder)
    dist.barrier()
    train(tiny_llama, options, folder, checkpoint)


def work(folder):
    machine.as_under_torchrun()
    machine.with_fsdp_on_the_cpu()
    results = {}
    for name, job in JOBS.items():
        results["ours", name] = with_and_without_a_stop(*job, folder / name)
    for name, job in PLAIN_JOBS.items():
        results["plain", name] = with_and_without_a_stop(
            *job, folder / "plain" / name, is_ours=False
        )
    for name in BEST_JOBS:
        build, options = JOBS[name]
        results["best", name] = train(build, options | BEST, folder / "best" / name)
    results["under_ddp"], _ = train(
        llava, DDP, folder / "under_ddp", folder / "fsdp2_sharded_unused_tower/checkpoint-2"
    )
    with pytest.raises(shardinit.CheckpointError, match=r"no values for .*scorer\.weight"):
        train(with_an_added_head, DDP, folder / "lacking", folder / "fused_keys/checkpoint-2")
    with_another_optimiser(folder / "another")
    train(tiny_llama, DDP | {"save_only_model": True}, folder / "another")
    assert not list(folder.glob("another/*/*_shardinit")), "they would pass for the new run's"
    odd = {"optimizer_cls_and_kwargs": (WithComplexState, {})}
    train(tiny_llama, fsdp(), folder / "odd", **odd)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer_checkpoints")


@pytest.fixture(scope="module")
def results(folder):
    return run_ranks(2, work, folder, timeout=500)[0]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("name", JOBS)
def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(results, name):
    assert_same(*results["ours", name])


@pytest.mark.parametrize("name", PLAIN_JOBS)
def test_the_checkpoints_of_a_plain_trainer_resume(results, name):
    assert_same(*results["plain", name])


@pytest.mark.parametrize("name", BEST_JOBS)
def test_the_best_model_is_loaded_at_the_end(results, name):
    last, saved = results["best", name]
    assert any(not torch.equal(saved[2][key], saved[STEPS][key]) for key in last)
    assert_same(last, saved[2])


def test_a_run_under_fsdp2_goes_on_under_ddp(results):
    _, never_stopped = results["ours", "fsdp2_sharded_unused_tower"]
    torch.testing.assert_close(results["under_ddp"], never_stopped, rtol=0, atol=1e-4)


def test_a_sharded_checkpoint_opens_with_from_pretrained(results, folder):
    step = folder / "fsdp2_sharded_fused_keys/checkpoint-4/pytorch_model_fsdp_shardinit"
    opened = transformers.AutoModelForCausalLM.from_pretrained(step)
    assert_same(opened.state_dict(), results["ours", "fsdp2_sharded_fused_keys"][1])


def test_state_that_we_cannot_store_is_left_to_the_trainer(results, folder):
    names = {path.name for path in (folder / "odd/checkpoint-2").iterdir()}
    assert {"optimizer.bin", "pytorch_model_fsdp_shardinit"} <= names
    assert not {"optimizer_shardinit", "pytorch_model_fsdp.bin"} & names
