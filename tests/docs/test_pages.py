"""The code in the guides and reference pages runs, and does what the page says.

The guides that are not named here are run beside the tests of their subjects.
"""

import importlib.util
import math
import re

import pytest
import torch
import transformers

import shardinit
from tests.docs.blocks import run_page, run_script, scripts_and_files
from tests.formats.hub import need_from_hub
from tests.integrations.stacks.jobs import train_steps, with_values
from tests.support.needs import missing

MACHINE = "from tests.integrations.stacks import machine\n"
FSDP_PLUGIN = MACHINE + "machine.with_fsdp_on_the_cpu()\n"


def need_installed(*libraries):
    """Only the ranks import them."""
    for library in libraries:
        if importlib.util.find_spec(library) is None:
            missing(f"needs {library}, which is not installed")


def run_guide(name, folder, index=0, preamble=""):
    script = scripts_and_files(f"docs/guides/{name}")[0][index]
    assert script.startswith("# torchrun --nproc-per-node 2 ")
    return run_script(preamble + script, folder, world_size=2)


def losses(printed):
    found = [float(loss) for loss in re.findall(r"step \d: loss (\d+\.\d+)\n", printed)]
    assert found[0] > found[1] > found[2]
    return found


def ordinary_model():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes)
    return with_values(lambda: transformers.LlamaForCausalLM(config), seed=0)


@pytest.fixture(scope="module")
def unsharded_fingerprint():
    return shardinit.fingerprint(ordinary_model())


def test_the_training_loop_learns(tmp_path):
    assert len(losses(run_page("docs/guides/training-loop.md", tmp_path)[0])) == 6


def test_transformers_plans_train_and_save(tmp_path, unsharded_fingerprint):
    printed = run_guide("distributed-config.md", tmp_path)
    assert printed.count(unsharded_fingerprint) == 2
    assert losses(printed)[:3] == losses(printed)[3:]
    assert (tmp_path / "trained/model.safetensors").exists()


@pytest.fixture(scope="module")
def ordinary_ddp():
    """Each rank's losses in the DDP, Fabric and DeepSpeed guides, computed in one process."""
    model, steps = ordinary_model(), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    batches = [torch.arange(32).view(2, 16) + rank for rank in range(2)]
    for _ in range(3):
        steps.append(torch.stack([model(tokens, labels=tokens).loss for tokens in batches]))
        steps[-1].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(steps, dim=1).tolist()


def test_ddp_and_fsdp1_train_as_an_ordinary_model(tmp_path, unsharded_fingerprint, ordinary_ddp):
    printed = run_guide("ddp-fsdp1.md", tmp_path)
    assert printed.count(unsharded_fingerprint) == 2
    first, second = ordinary_ddp
    assert losses(printed) == pytest.approx(first * 2 + second * 2, abs=0.0011)


@pytest.mark.integration
def test_fabric_trains_as_an_ordinary_model(tmp_path, unsharded_fingerprint, ordinary_ddp):
    need_installed("lightning_fabric")
    printed = run_guide("fabric.md", tmp_path, index=1)
    assert printed.count(unsharded_fingerprint) == 2
    assert losses(printed) == pytest.approx([*ordinary_ddp[0], *ordinary_ddp[1]], abs=0.0011)


@pytest.mark.integration
def test_deepspeed_trains_as_an_ordinary_model(tmp_path, ordinary_ddp):
    need_installed("deepspeed")
    preamble = MACHINE + "machine.without_compiled_collectives()\n"
    printed = run_guide("deepspeed.md", tmp_path, preamble=preamble)
    assert losses(printed) == pytest.approx([*ordinary_ddp[0], *ordinary_ddp[1]], abs=0.0011)


@pytest.fixture(scope="module")
def one_process():
    """The losses of an ordinary model on the batch of the Lightning and accelerate guides."""
    model = ordinary_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return train_steps(model, optimizer, batch=lambda step: torch.arange(16)[None])[:3]


@pytest.mark.integration
def test_lightning_trains_as_an_ordinary_model(tmp_path, unsharded_fingerprint, one_process):
    need_installed("pytorch_lightning")
    script = scripts_and_files("docs/guides/fabric.md")[0][0]
    again = "trainer.lightning_module.configure_model()\n"  # as a later `validate` would
    printed = run_script(script + again, tmp_path)
    assert printed.count(unsharded_fingerprint) == 2
    assert losses(printed) == pytest.approx(one_process * 2, abs=0.0011)


@pytest.mark.integration
def test_accelerate_trains_as_an_ordinary_model(tmp_path, unsharded_fingerprint, one_process):
    need_installed("accelerate")
    printed = run_guide("accelerate.md", tmp_path, preamble=FSDP_PLUGIN)
    assert printed.count(unsharded_fingerprint) == 2
    assert losses(printed) == pytest.approx(one_process * 2, abs=0.0011)


@pytest.mark.integration
def test_the_trainer_trains_and_saves(tmp_path, one_process):
    need_installed("accelerate")
    printed = run_guide("trainer.md", tmp_path, preamble=FSDP_PLUGIN)
    assert losses(printed)[0] == pytest.approx(one_process[0], abs=0.0011)
    assert (tmp_path / "run/model.safetensors").exists()


@pytest.mark.integration
def test_trl_tunes_preferences_and_saves_an_adapter(tmp_path):
    need_installed("trl", "peft")
    need_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    preamble = FSDP_PLUGIN + "machine.without_telemetry()\n"
    printed = run_guide("preference-tuning.md", tmp_path, preamble=preamble)
    found = [float(loss) for loss in re.findall(r"{'loss': '?([\d.]+)", printed)]
    dpo, sft = found[:3], found[3:]
    assert dpo[0] == pytest.approx(math.log(2), abs=1e-3)  # the reference starts as the model
    assert dpo[0] > dpo[1] > dpo[2]
    assert sft[0] > sft[1] > sft[2]
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()


def test_a_plan_of_your_own_gives_the_unsharded_bits(tmp_path):
    (_, script), _ = scripts_and_files("docs/guides/distributed-config.md")
    assert run_script(script, tmp_path) == ""  # the page asserts its own claim


def test_the_mindspeed_guide_trains(tmp_path):
    assert len(losses(run_page("docs/guides/mindspeed.md", tmp_path)[0])) == 6


@pytest.mark.parametrize(
    ("page", "says"),
    [("loading", "2 tensors initialised, 4 loaded"), ("materialize", "rule: normal(mean=0")],
)
def test_a_pages_report_says_what_the_page_does(page, says, tmp_path):
    assert says in run_page(f"docs/reference/{page}.md", tmp_path)[0]


@pytest.mark.parametrize(
    "page", ["checks", "fingerprint", "formats", "initialisers", "recording", "resuming", "saving"]
)
def test_a_pages_own_assertions_hold(page, tmp_path):
    assert not any(run_page(f"docs/reference/{page}.md", tmp_path))
