"""The code on the pages about saving runs, and does what they say."""

import re
import statistics

import pytest
import torch
from safetensors.torch import load_file

import shardinit
from tests.docs.blocks import run_page, run_script, scripts_and_files
from tests.formats.hub import need_from_hub
from tests.support.needs import needs

LORA = """
import os, signal, torch, torch.distributed as dist, peft, shardinit
from transformers import AutoModelForCausalLM

def set_up():
    model = AutoModelForCausalLM.from_pretrained("{name}", dtype=torch.float32)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))

dist.init_process_group("gloo")
model = shardinit.shard(shardinit.defer(set_up))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
tokens = torch.arange(100, 148).view(6, 8).chunk(dist.get_world_size())[dist.get_rank()]

def log(what):
    fingerprint = shardinit.fingerprint(model)
    if dist.get_rank() == 0:
        with open("log", "a") as file:
            print(what, fingerprint, file=file)

with shardinit.Checkpoints("run", model, dict(optimizer=optimizer), keep=1) as run:
    log(f"resumed-{{(start := run.resume(seed=0))}}")
    for step in range(start + 1, 4):
        model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(f"trained-{{step}}")
        run.save(step)
        if step == 2 and dist.get_world_size() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
"""


def losses(printed):
    """Each step's mean over the ranks."""
    found = re.findall(r"step (\d+): loss (\S+)", printed)
    return {int(n): statistics.mean(float(x) for m, x in found if m == n) for n, _ in found}


def test_a_job_stopped_on_two_ranks_and_resumed_on_three_is_one_that_never_stopped(tmp_path):
    (script,), _ = scripts_and_files("docs/guides/resuming.md")
    stopped, unbroken = tmp_path / "stopped", tmp_path / "unbroken"
    stopped.mkdir()
    unbroken.mkdir()
    first = losses(run_script(script.replace("(seed=0), 6)", "(seed=0), 3)"), stopped))
    second = losses(run_script(script, stopped, 3))
    expected = losses(run_script(script, unbroken, 1))
    assert (list(first), list(second)) == ([1, 2, 3], [4, 5, 6])
    assert first | second == pytest.approx(expected, abs=1e-4)
    last = "run/step-00000006/model.safetensors"
    torch.testing.assert_close(
        load_file(stopped / last), load_file(unbroken / last), atol=1e-3, rtol=0
    )


def test_a_step_is_read_as_its_page_says(tmp_path):
    assert run_page("docs/reference/steps.md", tmp_path) == [""]  # the page asserts its own claim


@pytest.mark.sweep
@pytest.mark.integration
def test_smollm2_with_lora_is_killed_on_two_ranks_and_finishes_on_three(tmp_path):
    peft = needs("peft")
    need_from_hub(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(AssertionError, match="exit codes") as killed:
        run_script(LORA.format(name=name), tmp_path, 2)
    if "-9" not in str(killed.value).splitlines()[0]:
        raise killed.value
    run_script(LORA.format(name=name), tmp_path, 3)
    log = dict(map(str.split, (tmp_path / "log").read_text().splitlines()))
    start = 2 if "resumed-2" in log else 1
    lines = (tmp_path / "log").read_text().splitlines()
    assert f"trained-{start} {log[f'resumed-{start}']}" in lines[:3]
    (step,) = (tmp_path / "run").glob("step-*")
    assert sum(path.stat().st_size for path in step.rglob("*")) < 7 * 10**6
    opened = peft.AutoPeftModelForCausalLM.from_pretrained(step, dtype=torch.float32)
    assert shardinit.fingerprint(opened) == log["trained-3"]


def test_the_saving_pages_code_runs(tmp_path):
    (printed,) = run_page("docs/guides/saving.md", tmp_path)
    assert printed.count("['config.json', 'generation_config.json', 'model.safetensors']") == 2
