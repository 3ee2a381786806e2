"""The README's script under torchrun itself. Other pages' ranks are forked, which is faster."""

import os
import subprocess
import sys

import pytest

from tests.docs.blocks import run_script, scripts_and_files
from tests.formats.hub import need_from_hub
from tests.support.needs import needs


def test_the_readme_gives_the_same_bits_under_torchrun_as_on_one_rank(tmp_path):
    (script, _), _ = scripts_and_files("README.md")
    (tmp_path / "train.py").write_text(script)
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    printed = subprocess.check_output(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch.split(),
            "--local-addr=127.0.0.1",
            "train.py",
        ],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )
    alone = run_script(script, tmp_path, 1).strip()
    assert f"# {alone} " in script
    assert printed.count(alone) == 2


@pytest.mark.integration
def test_the_readme_shows_what_its_pretrained_model_prints(tmp_path):
    needs("peft")
    need_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    (_, script), _ = scripts_and_files("README.md")
    counts, _ = run_script(script, tmp_path).split(", in ", 1)
    assert f"# {counts}, in " in script
