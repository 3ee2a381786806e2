"""From the constructor to a filled shard, beside the usual way: meta, `to_empty`, `init_weights`.

Each round has a fresh process, and is timed by its CPU time after imports.
"""

import functools
import gc
import time
from collections.abc import Callable, Iterator

import torch
import transformers
from torch import nn

import shardinit
from benchmarks.results import Result
from benchmarks.timing import warm_free_memory
from tests.support.models import LLAMA_405B, llama, on_meta, shard_llama
from tests.support.ranks import fake_rank, run_alone

Build = Callable[[], nn.Module]


def _deepseek(**sizes: int) -> nn.Module:
    return transformers.DeepseekV3ForCausalLM(transformers.DeepseekV3Config(**sizes))


def _layers(tensors: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(tensors // 2)))


def _ours_as_a_rank(build: Build) -> None:
    torch.set_default_dtype(torch.bfloat16)
    with fake_rank(3, 1024):
        shardinit.materialize(shardinit.shard(shardinit.defer(build)), seed=0, progress=False)


def _usual_as_a_rank(build: Build) -> None:
    torch.set_default_dtype(torch.bfloat16)
    with fake_rank(3, 1024):
        model = shard_llama(on_meta(build)).to_empty(device=torch.device("cpu"))
        for module in model.modules():  # or `init_weights` would skip it
            vars(module).pop("_is_hf_initialized", None)
        model.init_weights()


def _ours(build: Build) -> None:
    shardinit.materialize(shardinit.defer(build), seed=0, progress=False)


def _usual(build: Build) -> None:
    for layer in on_meta(build).to_empty(device=torch.device("cpu")).children():
        layer.reset_parameters()


def _seconds(way: Callable[[Build], None], build: Build, small: Build) -> float:
    torch.set_num_threads(1)
    way(small)  # whatever is imported on first use
    gc.unfreeze()  # which the fork server did, and a real job does not
    gc.collect()
    warm_free_memory(2 * 2**30)
    start = time.process_time()
    way(build)
    return time.process_time() - start


def _least(
    ways: list[Callable[[Build], None]], build: Build, small: Build, rounds: int
) -> list[float]:
    times = [
        [run_alone(_seconds, way, build, small, timeout=900) for way in ways] for _ in range(rounds)
    ]
    return list(map(min, zip(*times, strict=True)))


def run() -> Iterator[Result]:
    peer = "meta + `fully_shard` + `to_empty` + `init_weights()`"
    for name, build, small, target, rounds in [
        ("Llama 405B", functools.partial(llama, **LLAMA_405B), llama, 6.5, 4),
        ("DeepSeek-V3", _deepseek, functools.partial(_deepseek, num_hidden_layers=1), 2.5, 2),
    ]:
        ours, usual = _least([_ours_as_a_rank, _usual_as_a_rank], build, small, rounds)
        yield Result(f"{name} as one of 1,024 ranks", ours, "s", peer, usual, faster=target)

    peer = "meta + `to_empty` + `reset_parameters()`"
    for count, rounds, within in ((10_000, 8, 1), (100_000, 2, 1.3)):
        build, small = (functools.partial(_layers, n) for n in (count, 2))
        ours, usual = _least([_ours, _usual], build, small, rounds)
        yield Result(f"{count:,} small tensors", ours, "s", peer, usual, within=within)
