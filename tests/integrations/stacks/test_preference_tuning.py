"""TRL's trainers with the mixin on two ranks, against TRL as it comes in one process."""

import dataclasses

import pytest
import torch
import transformers

import shardinit
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import STEPS, fsdp, pretrained, whole_state
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration
trl, peft, datasets = needs("trl"), needs("peft"), needs("datasets")
needs("bitsandbytes")

from tests.integrations.stacks import trl_jobs  # noqa: E402
from tests.integrations.stacks.trl_jobs import NEW_TOKEN, Job, make, train  # noqa: E402

SAVES = {"save_strategy": "steps", "save_steps": 2}
TEMPLATE = {"chat_template_path": "template"}
PRECOMPUTES = {"precompute_ref_log_probs": True}
WRAPS_LLAMA = fsdp(reshard_after_forward=False, transformer_layer_cls_to_wrap=["LlamaDecoderLayer"])
QLORA = {"model": "name", "has_lora": True, "is_in_4_bits": True, "base": "untied"}
KEEPS_THE_BEST = SAVES | {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
JOBS = {
    "dpo": Job("DPO", options=SAVES),
    "dpo_lora": Job("DPO", has_lora=True, options=SAVES),
    "dpo_qlora": Job("DPO", **QLORA, options=SAVES),
    "kto_by_name": Job("KTO", "name", options=SAVES),
    "reward_lora": Job("Reward", has_lora=True),
    "grpo": Job("GRPO", judge="name", sharding=WRAPS_LLAMA),
    "new_tokens": Job("SFT", has_lora=True, options=TEMPLATE, base="untied"),
    "new_tokens_tied": Job("SFT", has_lora=True, options=TEMPLATE),
}
MORE_JOBS = {
    "dpo_reference": Job("DPO", reference="deferred", base="untied"),
    "dpo_adapter": Job("DPO", "adapter", options=SAVES),
    "dpo_sharded": Job("DPO", "sharded"),
    "dpo_sharded_adapter": Job("DPO", "sharded adapter"),
    "dpo_precomputed": Job("DPO", "name", options=PRECOMPUTES),
    "dpo_precomputed_again": Job("DPO", "name", options=PRECOMPUTES, base="other"),
    "dpo_precomputed_lora": Job("DPO", has_lora=True, options=PRECOMPUTES),
    "dpo_synced": Job("DPO", options={"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "dpo_ddp": Job("DPO", sharding={}),
    "kto_lora": Job("KTO", has_lora=True, options=SAVES),
    "reward_by_name": Job("Reward", "name"),
    "grpo_lora": Job("GRPO", judge="deferred", has_lora=True),
    "grpo_sharded": Job("GRPO", "sharded", judge="name"),
    "new_tokens_in_full": Job("SFT", options=TEMPLATE),
    "new_tokens_resumed": Job("SFT", has_lora=True, options=TEMPLATE | SAVES),
    "sft_qlora": Job("SFT", **QLORA, options=TEMPLATE | SAVES),
    "sft_qlora_bf16": Job("SFT", **QLORA, options=SAVES | {"bf16": True}, sharding={}),
    "sft_qlora_best": Job("SFT", **QLORA, options=KEEPS_THE_BEST),
    "dpo_qlora_precomputed": Job("DPO", **QLORA, options=PRECOMPUTES),
    "kto_qlora": Job("KTO", **QLORA),
    "reward_qlora": Job("Reward", **QLORA),
    "grpo_qlora": Job("GRPO", **QLORA, judge="deferred"),
}
ALL_JOBS = JOBS | MORE_JOBS


def jobs_where(condition):
    names = [name for name, job in ALL_JOBS.items() if condition(job)]
    return pytest.mark.parametrize(
        "name", [pytest.param(n, marks=[pytest.mark.sweep] * (n in MORE_JOBS)) for n in names]
    )


def run_jobs(folder, jobs):
    machine.as_under_torchrun()
    machine.with_fsdp_on_the_cpu()
    outcomes = {}
    for name, job in jobs.items():
        outcomes[name] = train(trainer := make(job, folder, folder / name))
        if name == "new_tokens_tied":
            trainer.save_model()
        if "save_steps" in job.options:
            again = make(job, folder, folder / "again")
            outcomes[name, "resumed"] = train(again, str(folder / name / "checkpoint-2"))
    return outcomes


def generate(folder):
    """So many tokens end a completion that the ranks finish theirs at different times."""
    ends = {"generation_kwargs": {"eos_token_id": list(range(50))}}
    job = Job("GRPO", judge="name", options={"max_steps": 2, "max_completion_length": 8} | ends)
    return [
        train(make(dataclasses.replace(job, has_lora=lora), folder, folder, rollout_func=None))
        for lora in (False, True)
    ]


def start_from_a_checkpoint(folder):
    options = {"materialize_options": {"checkpoint": folder / "other"}}
    with pytest.raises(ValueError, match="Leave ref_model out"):
        make(Job("DPO", reference="deferred"), folder, folder, **options)
    return whole_state(make(Job("DPO"), folder, folder, **options).ref_model)


def refusals(folder):
    with pytest.raises(ValueError, match=r"defer\(model.add_adapter, 'ref'"):
        make(Job("DPO", "sharded adapter without a reference"), folder, folder)
    with pytest.raises(ValueError, match="leave chat_template_path out"):
        make(Job("SFT", "sharded", options=TEMPLATE), folder, folder)
    wrapped = {"sub_modules_to_wrap": ["model.layers.{*}", "lm_head"]}
    with pytest.raises(ValueError, match="head is an FSDP2 unit by itself"):
        make(Job("SFT", "sharded", base="untied", config=wrapped), folder, folder)
    job = Job("GRPO", "sharded", judge="name", config={"sub_modules_to_wrap": ["model.layers.{*}"]})
    with pytest.raises(shardinit.ConfigError, match="defer and shard it yourself"):
        make(job, folder, folder)
    make(dataclasses.replace(job, judge="sharded"), folder, folder)


def two_ranks_work(folder):
    outcomes = run_jobs(folder, JOBS)
    refusals(folder)
    return outcomes | {"generated": generate(folder), "start": start_from_a_checkpoint(folder)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    trl_jobs.publish(folder := tmp_path_factory.mktemp("trl"))
    return folder


@pytest.fixture(scope="module")
def usual(folder):
    return run_ranks(2, two_ranks_work, folder, timeout=500)[0]


@pytest.fixture(scope="module")
def more(folder):
    return run_ranks(2, run_jobs, folder, MORE_JOBS, timeout=500)[0]


@pytest.fixture
def outcomes(name, request):
    return request.getfixturevalue("more" if name in MORE_JOBS else "usual")


@pytest.fixture(autouse=True)
def forgotten_accelerators():
    yield
    machine.forget_accelerators()


@jobs_where(lambda job: not (job.has_lora and job.base == "base" and job.kind == "SFT"))
def test_the_losses_and_weights_are_those_of_plain_trl_in_one_process(outcomes, name, folder):
    ours = outcomes[name]
    plain = trl_jobs.train_plain(ALL_JOBS[name], folder, ours.start)
    assert len(set(plain.losses)) == STEPS
    if ALL_JOBS[name].options.get("bf16"):  # the ranks round their gradients before they sum them
        assert ours.losses == pytest.approx(plain.losses, abs=5e-4)
        return
    assert ours.losses == pytest.approx(plain.losses, abs=2e-6)
    if any(value.dtype == torch.bfloat16 for value in plain.end.values()):
        # TRL 1.10 casts QLoRA's adapters to bfloat16 in any run, and every step rounds them.
        for key in filter(lambda key: "lora_" in key, ours.end):
            update = plain.end[key] - ours.start[key]
            assert (ours.end[key] - plain.end[key]).norm() <= 0.05 * update.norm(), key
        return
    # bitsandbytes lists a 4-bit layer's tensors under other keys.
    floats = {key: value for key, value in ours.end.items() if value.is_floating_point()}
    wanted = {key: plain.end[key] for key in floats} if ALL_JOBS[name].is_in_4_bits else plain.end
    torch.testing.assert_close(floats, wanted, rtol=0, atol=1e-4)


@jobs_where(lambda job: "save_steps" in job.options)
def test_a_resumed_run_is_one_that_never_stopped(outcomes, name):
    assert outcomes[name, "resumed"].losses == outcomes[name].losses
    torch.testing.assert_close(outcomes[name, "resumed"].end, outcomes[name].end, rtol=0, atol=0)


@jobs_where(
    lambda job: (
        job.sharding
        and job.kind in ("DPO", "KTO", "GRPO")
        and (job.judge or not (job.has_lora or "adapter" in job.model))
        and job.options != PRECOMPUTES
    )
)
def test_a_rank_holds_half_of_a_frozen_model_and_never_all(outcomes, name):
    assert max(outcomes[name].shares_at_rest) < 0.51
    assert max(outcomes[name].shares_in_forward) < 0.9


@pytest.mark.parametrize("name", ["new_tokens", "new_tokens_tied"])
def test_the_rows_of_new_tokens_train_under_lora(usual, name):
    start, end = usual[name].start, usual[name].end
    key = next(key for key in start if "embed_tokens" in key and "delta" in key)
    assert (end[key][0] != start[key][0]).all()


def test_a_tied_heads_new_rows_train_as_in_one_process_and_reopen(usual, folder):
    """Without the mixin, TRL cannot run this job."""
    ours = usual["new_tokens_tied"]
    job = dataclasses.replace(JOBS["new_tokens_tied"], sharding={})
    with pytest.warns(UserWarning, match="taken out of modules_to_save"):
        alone = train(make(job, folder, folder / "alone"))
    assert ours.losses == pytest.approx(alone.losses, abs=2e-6)
    (base := pretrained(folder / "base", False)).resize_token_embeddings(128)
    opened = peft.PeftModel.from_pretrained(base, folder / "new_tokens_tied")
    delta = next(value for key, value in ours.end.items() if "delta" in key)
    assert torch.equal(opened.get_output_embeddings().weight[NEW_TOKEN:], delta)


def test_grpo_learns_from_its_own_completions(usual):
    for outcome in usual["generated"]:
        assert torch.tensor(outcome.losses).isfinite().all()
        assert any(not torch.equal(outcome.end[key], was) for key, was in outcome.start.items())


def test_the_reference_that_trl_makes_starts_from_the_policys_checkpoint(usual, folder):
    expected = pretrained(folder / "other", False).state_dict()
    torch.testing.assert_close(usual["start"], expected, rtol=0, atol=0)


def test_a_subclass_gets_values_in_a_model_that_it_loads_for_itself(folder, monkeypatch):
    load = transformers.AutoModelForSequenceClassification

    class Scoring(trl.SFTTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.scorer = load.from_pretrained(folder / "judge")

    monkeypatch.setitem(trl_jobs.TRAINERS, "SFT", Scoring)
    scorer = make(Job("SFT", sharding={}), folder, folder).scorer
    expected = load.from_pretrained(folder / "judge").state_dict()
    torch.testing.assert_close(scorer.state_dict(), expected, rtol=0, atol=0)
