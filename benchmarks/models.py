"""A Llama of 1.2B parameters in float32, from its config to its weights, on two threads."""

import functools
import gc
import os
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn

import shardinit
from benchmarks.results import Result
from benchmarks.timing import threads, warm_free_memory
from tests.support.models import llama, on_meta, shard_llama
from tests.support.ranks import fake_rank

_WARM_BYTES = 6 * 2**30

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


def _seconds(call: Callable[[], object], *, with_system: bool = True) -> float:
    gc.collect()
    warm_free_memory(_WARM_BYTES)
    start, user = time.perf_counter(), os.times().user
    _kept = call()  # freeing it is not part of the work
    wall, user = time.perf_counter() - start, os.times().user - user
    return wall if with_system else min(wall, user)


def _materialize_seconds(shard: Callable[[nn.Module], nn.Module]) -> float:
    def once() -> float:
        model = shard(shardinit.defer(build))
        return _seconds(lambda: shardinit.materialize(model, seed=0, progress=False))

    return min(once() for _ in range(7))


def run() -> Iterator[Result]:
    with threads(2):
        ours = min(_seconds(_ours) for _ in range(5))
        meta, eager = (
            min(_seconds(peer, with_system=False) for _ in range(2))
            for peer in (_init_weights, build)
        )
        whole = _materialize_seconds(lambda model: model)
        with fake_rank(0, 8):
            eighth = _materialize_seconds(shard_llama)
    work = "Llama 1.2B, `defer` + `materialize`"
    yield Result(work, ours, "s", "meta + `to_empty` + `init_weights()`", meta, faster=5)
    yield Result(work, ours, "s", "eager construction", eager, faster=10)
    yield Result("Llama 1.2B, `materialize` as rank 0 of 8", eighth, "s", "whole", whole, faster=5)
