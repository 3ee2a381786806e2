"""The training scripts of `examples/` learn, and as one process does."""

import re

import pytest
import torch

from tests.docs.blocks import ROOT, run_script
from tests.formats.hub import need_from_hub
from tests.support.needs import needs


def run_example(folder, world_size, name, *arguments):
    argv = [str(ROOT / "examples" / name), *map(str, arguments)]
    script = f"import runpy, sys\nsys.argv = {argv}\nrunpy.run_path(sys.argv[0], None, '__main__')"
    printed = run_script(script, folder, world_size)
    return printed.splitlines()[0], [float(loss) for loss in re.findall(r"loss (\S+)", printed)]


@pytest.mark.parametrize(("model_type", "name"), [("llama", "dense"), ("mixtral", "moe")])
def test_the_example_trains_on_two_ranks_as_on_one(tmp_path, model_type, name):
    (tmp_path / "empty.yaml").touch()
    command = "train.py", "--steps=4", model_type
    weights, losses = run_example(tmp_path, 2, *command, ROOT / f"examples/{name}.yaml")
    alone = tmp_path / "empty.yaml", "--folder=alone"
    expected_weights, expected = run_example(tmp_path, 1, *command, *alone)
    assert weights == expected_weights
    assert losses == pytest.approx(expected, abs=0.01)
    assert losses[3] < losses[0] - 0.1
    assert (tmp_path / f"runs/{model_type}/step-00000004/config.json").exists()


@pytest.mark.integration
def test_the_lora_example_goes_from_the_hub_to_an_adapter_that_peft_opens(tmp_path):
    peft = needs("peft")
    need_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    _, losses = run_example(tmp_path, 2, "finetune_lora.py", "adapter", "--steps=2")
    assert losses[1] < losses[0]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    trained = [p for name, p in model.named_parameters() if "lora_B" in name]
    assert len(trained) == 30 * 7
    assert all(map(torch.any, trained))
