"""What `defer` costs above building on the meta device, and how it grows with the model."""

import functools
import time
from collections.abc import Callable, Iterator

from torch import nn

import shardinit
from benchmarks.results import Result
from benchmarks.timing import best_times, in_fresh_process
from tests.support.memory import MiB, peak_growth
from tests.support.models import LLAMA_405B, llama, on_meta

Build = Callable[[], nn.Module]


def _first_build(how: Callable[[Build], nn.Module]) -> tuple[float, float]:
    """Seconds and MiB of a process's first large model, once the model's own code is loaded."""
    on_meta(llama)
    with peak_growth() as growth:
        start = time.perf_counter()
        how(functools.partial(llama, **LLAMA_405B))
        seconds = time.perf_counter() - start
    return seconds, growth.bytes / MiB


def _many(tensors: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(tensors // 2)))


def _defer_and_materialize(tensors: int) -> object:
    return shardinit.materialize(shardinit.defer(_many, tensors), seed=0)


def run() -> Iterator[Result]:
    meta_seconds, meta_memory = in_fresh_process(_first_build, on_meta)
    seconds, memory = in_fresh_process(_first_build, shardinit.defer)
    work, peer = "Recording Llama 405B", "building on meta"
    yield Result(work, seconds, "s", peer, meta_seconds, limit=round(meta_seconds + 2, 2))
    yield Result(work, memory, "MiB", peer, meta_memory, limit=round(meta_memory + 100))

    for work, call in {
        "`defer`": functools.partial(shardinit.defer, _many),
        "`defer` + `materialize`": _defer_and_materialize,
    }.items():
        times = best_times({n: functools.partial(call, n) for n in (5_000, 50_000)}, rounds=2)
        few, many = (seconds / count * 1e6 for count, seconds in times.items())
        yield Result(f"{work}, each of 50,000 tensors", many, "µs", "of 5,000", few, within=1.5)
