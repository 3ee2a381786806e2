"""Run the code on a page of the docs.

Each `python` block is a script. The scripts of a page run in order, in one empty folder.

- A first line such as `# torchrun --nproc-per-node 2 train.py` runs it on that many ranks, in the
  environment that torchrun gives. Other scripts run in one process.
- A block of another language whose first line is a file name, such as `# fsdp2.yaml`, is saved.
- `<!-- continued -->` on the line above a block adds it to the script before.
- `<!-- fragment -->` on the line above a block leaves it out, but it must still compile.
"""

import os
import re
import runpy
import socket
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.ranks import _run

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^(?:<!-- (\w+) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_RANKS = re.compile(r"#.*torchrun.*--nproc[-_]per[-_]node[ =](\d+)")
_FILE_NAME = re.compile(r"# ([\w.-]+\.\w+)\n")


def scripts_and_files(page):
    scripts, files = [], {}
    for mark, language, code in _BLOCK.findall((ROOT / page).read_text()):
        if language != "python":
            if name := _FILE_NAME.match(code):
                files[name[1]] = code
        elif mark == "fragment":
            compile(code, str(page), "exec")
        elif mark == "continued":
            scripts[-1] += "\n" + code
        else:
            scripts.append(code)
    return scripts, files


def run_page(page, folder):
    """Run the scripts of `page`, a path from the project's root. Return what each one printed."""
    scripts, files = scripts_and_files(page)
    assert scripts, f"{page} has no code to run"
    for name, text in files.items():
        (folder / name).write_text(text)
    return [run_script(script, folder) for script in scripts]


def run_script(script, folder, world_size=None):
    """Return what the ranks printed, in the order of ranks."""
    path = folder / "script.py"
    path.write_text(script)
    if world_size is None and (match := _RANKS.match(script)):
        world_size = int(match[1])
    with tempfile.TemporaryDirectory() as results:
        if world_size is None:
            return _run([(_as_main, (path, {}))], Path(results), timeout=300)[0]
        store = _store_on_loopback()
        jobs = [
            (_as_main, (path, _torchrun_environment(rank, world_size, store.port)))
            for rank in range(world_size)
        ]
        return "".join(_run(jobs, Path(results), timeout=300))


def _store_on_loopback():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def _torchrun_environment(rank, world_size, port):
    return {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        "GROUP_RANK": 0,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "docs",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
    }


def _as_main(path, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.chdir(path.parent)
    torch.set_num_threads(1)
    with tempfile.TemporaryFile("w+") as printed:
        sys.argv, sys.stdout = [path.name], printed
        runpy.run_path(str(path), run_name="__main__")
        printed.seek(0)
        return printed.read()
