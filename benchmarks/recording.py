"""What `defer` costs above building on the meta device, and how it grows with a loop."""

import functools
import time
from collections.abc import Callable, Iterator

from torch import nn

import shardinit
from benchmarks.results import Result
from benchmarks.timing import best_times, in_fresh_process
from tests.recipe.test_bounds import recurrence, scaled_rows, sparse
from tests.support.memory import MiB, peak_growth
from tests.support.models import LLAMA_405B, llama, on_meta

Build = Callable[[], nn.Module]
_LOOPS = {
    scaled_rows: "Rows under `w[i] *= 0.5`",
    recurrence: "Rows under `w[i] = w[i - 1] * 0.99`",
    sparse: "Columns under `nn.init.sparse_`",
}


def _first_build(how: Callable[[Build], nn.Module]) -> tuple[float, float]:
    """Seconds and MiB of a process's first large model, once the model's own code is loaded."""
    on_meta(llama)
    with peak_growth() as growth:
        start = time.perf_counter()
        how(functools.partial(llama, **LLAMA_405B))
        seconds = time.perf_counter() - start
    return seconds, growth.bytes / MiB


def _defer_and_materialize(loop: Callable[[int], nn.Module], count: int) -> object:
    return shardinit.materialize(shardinit.defer(loop, count), seed=0)


def run() -> Iterator[Result]:
    meta_seconds, meta_memory = in_fresh_process(_first_build, on_meta)
    seconds, memory = in_fresh_process(_first_build, shardinit.defer)
    work, peer = "Recording Llama 405B", "building on meta"
    yield Result(work, seconds, "s", peer, meta_seconds, limit=round(meta_seconds + 2, 2))
    yield Result(work, memory, "MiB", peer, meta_memory, limit=round(meta_memory + 100))

    for loop in (scaled_rows, recurrence, sparse):
        calls = {n: functools.partial(_defer_and_materialize, loop, n) for n in (1_000, 10_000)}
        few, many = (seconds / n * 1e6 for n, seconds in best_times(calls, rounds=1).items())
        yield Result(f"{_LOOPS[loop]}, each of 10,000", many, "µs", "of 1,000", few, within=1.5)
