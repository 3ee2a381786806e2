"""The tutorial, on the real model."""

import re

import pytest
import torch
from safetensors.torch import load_file

from tests.docs.blocks import run_script, scripts_and_files
from tests.formats.hub import need_from_hub
from tests.support.needs import needs

(TRAIN, MERGE), _ = scripts_and_files("docs/tutorial.md")
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.integration
def test_a_stopped_job_resumes_and_its_merged_model_has_learnt(tmp_path):
    peft = needs("peft")
    need_from_hub(BASE)
    stopped = run_script(TRAIN.replace("STEPS + 1", "5"), tmp_path)
    resumed = run_script(TRAIN, tmp_path)
    assert re.findall(r"step (\d+):", stopped + resumed) == [str(n) for n in range(1, 13)]
    assert f"# {run_script(MERGE, tmp_path)}" in MERGE

    eager = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
    merged = load_file(tmp_path / "merged/model.safetensors")
    torch.testing.assert_close(merged, dict(eager.named_parameters()))
