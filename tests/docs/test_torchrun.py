"""The README's script under torchrun itself. Other pages' ranks are forked, which is faster."""

import os
import socket
import subprocess
import sys

from tests.docs.blocks import scripts_and_files


def test_the_readme_trains_on_two_nodes_and_prints_what_it_says(tmp_path):
    (script,), _ = scripts_and_files("README.md")
    (tmp_path / "train.py").write_text(script)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = (
        "-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --local-addr 127.0.0.1 "
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id readme train.py"
    )
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    nodes = [
        subprocess.Popen(
            [sys.executable, *launch.split()],
            cwd=tmp_path,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for _ in range(2)
    ]
    try:
        printed = [node.communicate(timeout=300)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0]
    assert printed[0] == printed[1]
    assert f"# {printed[0]}" in script
    assert [step.name for step in sorted(tmp_path.glob("run/step-*"))] == [
        "step-00000029",
        "step-00000030",
    ]
