"""The README's script under torchrun itself. Other pages' ranks are forked, which is faster."""

import os
import subprocess
import sys

from tests.docs.blocks import run_script, scripts_and_files


def test_the_readme_gives_the_same_bits_under_torchrun_as_on_one_rank(tmp_path):
    (script,), _ = scripts_and_files("README.md")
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
    assert alone
    assert printed.count(alone) == 2
