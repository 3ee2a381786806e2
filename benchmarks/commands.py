"""`plan` on the largest models, and the memory of `export` and of loading.

Needs Linux, and 6 GB free in the temporary folder.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch.distributed.checkpoint as dcp
import transformers

import shardinit
from benchmarks.results import Result
from benchmarks.timing import in_fresh_process
from shardinit.cli.app import app
from shardinit.cli.models import ModelChoice
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import fake_rank

_EXPERTS = "expert_parallel_size: 64\nmoe_modules: ['model.layers.{*}.mlp.experts']\n"
_IMPORTS = "import torch; from transformers import LlamaForCausalLM"
# Prints the peak itself: the figure that `wait4` gives is never below the parent's.
_COMMAND = """
import atexit, sys
from shardinit.cli import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()
"""


def run() -> Iterable[Result]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (experts := folder / "experts.yaml").write_text(_EXPERTS)
        llama = _saved(folder / "405b", "LlamaForCausalLM", _llama(16384, 53248, 126, 128))
        deepseek = _saved(folder / "671b", "DeepseekV3ForCausalLM", transformers.DeepseekV3Config())
        yield from _plan("Llama 405B", 405, llama)
        yield from _plan("DeepSeek-V3 671B", 671, deepseek, "--config", experts)

        small = _saved(folder / "1.5b", "LlamaForCausalLM", _llama(2048, 8192, 16, 32))
        weights = folder / "weights"
        growth = in_fresh_process(_export_growth, small, weights)
        yield Result("`export` of a bf16 Llama of 1.5B: extra memory", growth, "MiB", limit=256)
        yield from _load(weights, folder / "dcp")


def _llama(width: int, hidden: int, layers: int, heads: int) -> transformers.LlamaConfig:
    return transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
    )


def _saved(folder: Path, class_name: str, config: transformers.PreTrainedConfig) -> Path:
    config.architectures, config.dtype = [class_name], "bfloat16"
    config.save_pretrained(folder)
    return folder


def _plan(title: str, billions: int, model: Path, *options: object) -> Iterator[Result]:
    """The whole command, from the start of Python."""
    arguments = ["plan", model, "--world-size", 2048, "--json", *options]
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _COMMAND, *map(str, arguments)], capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    if done.returncode or json.loads(done.stdout)["parameters"] // 10**9 != billions:
        raise RuntimeError(f"The plan of {title} went wrong: {done.stdout[:500]} {done.stderr}")
    peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) / 1024
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _IMPORTS], check=True)
    peer, imports = "importing torch and transformers", time.perf_counter() - start
    yield Result(f"`plan` of {title} on 2,048 ranks: time", seconds, "s", peer, imports, within=1.7)
    yield Result(f"`plan` of {title} on 2,048 ranks: peak memory", peak, "MiB", limit=1536)


def _deferred(folder: Path) -> transformers.PreTrainedModel:
    return ModelChoice(str(folder), None).deferred()


def _export_growth(model: Path, folder: Path) -> float:
    _deferred(model)  # the limit is above the cost of importing and recording
    with peak_growth() as growth, contextlib.redirect_stdout(io.StringIO()):
        if app(["export", str(model), str(folder)], standalone_mode=False):
            raise RuntimeError("The export failed.")
    return growth.bytes / MiB


def _load(weights: Path, state: Path) -> Iterator[Result]:
    work = "Loading it as one of 8 ranks"
    extra = in_fresh_process(_load_growth, weights, weights)
    yield Result(f"{work}, from safetensors: extra memory", extra, "MiB", limit=64)
    chunk = in_fresh_process(_save_state, weights, state)
    extra = in_fresh_process(_load_growth, weights, state)
    title = f"{work}, from `torch.distributed.checkpoint`: extra memory"
    yield Result(title, extra, "MiB", "the largest chunk", chunk, within=1.05)


def _load_growth(model_folder: Path, checkpoint: Path) -> float:
    with fake_rank(3, 8):
        model = shardinit.shard(_deferred(model_folder))
        with peak_growth() as growth:
            report = shardinit.materialize(model, checkpoint=checkpoint)
    return (growth.bytes - report.local_bytes) / MiB


def _save_state(weights: Path, folder: Path) -> float:
    """Save from one rank, so each tensor is one chunk. Return the largest."""
    state = transformers.LlamaForCausalLM.from_pretrained(weights).state_dict()
    with warnings.catch_warnings(action="ignore"):  # that there is no process group
        dcp.save(state, checkpoint_id=folder, no_dist=True)
    return max(tensor.nbytes for tensor in state.values()) / MiB
