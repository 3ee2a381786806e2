"""A Llama of 1.2B parameters in float32, from its config to its weights, on two threads."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import nn

import shardinit
from benchmarks.recording import on_meta
from benchmarks.results import Result
from benchmarks.timing import best_times, threads
from tests.support.models import llama, shard_llama
from tests.support.ranks import fake_rank

build = functools.partial(
    llama,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    tie_word_embeddings=True,
)


def _ours() -> nn.Module:
    model = shardinit.defer(build)
    shardinit.materialize(model, seed=0, progress=False)
    return model


def _init_weights() -> nn.Module:
    model = on_meta(build).to_empty(device=torch.device("cpu"))
    model.init_weights()
    return model


def _materialize_seconds(shard: Callable[[nn.Module], nn.Module]) -> float:
    best = math.inf
    for _ in range(3):
        model = shard(shardinit.defer(build))
        call = functools.partial(shardinit.materialize, model, seed=0, progress=False)
        best = min(best, best_times({0: call}, rounds=1)[0])
    return best


def run() -> Iterator[Result]:
    with threads(2):
        times = best_times({"ours": _ours, "meta": _init_weights, "eager": build}, rounds=3)
        whole = _materialize_seconds(lambda model: model)
        with fake_rank(0, 8):
            eighth = _materialize_seconds(shard_llama)
    work = "Llama 1.2B, `defer` + `materialize`"
    peer = "meta + `to_empty` + `init_weights()`"
    yield Result(work, times["ours"], "s", peer, times["meta"], faster=5)
    yield Result(work, times["ours"], "s", "eager construction", times["eager"], faster=10)
    yield Result("Llama 1.2B, `materialize` as rank 0 of 8", eighth, "s", "whole", whole, faster=5)
