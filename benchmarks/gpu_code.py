"""The Triton kernel as compiled for an H100: its length and its compile time. Needs no GPU."""

import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.machine_code import disassemble, instructions_per_element
from benchmarks.results import Result
from benchmarks.timing import in_fresh_process
from shardinit.collector import paused_collector
from shardinit.kernels.gpu.geometry import geometry_of
from tests.kernels.cases import Case
from tests.kernels.compiling import TARGETS, aim_at, compile_for

TORCH_INSTRUCTIONS = 55  # for an element of its own `normal_`
COMPILE_TARGET = 2.1  # half of the first release's time, which is 4.2 times that of an empty kernel
STORES = {"float32": "STG.E.128", "bfloat16": "STG.E.64"}


def run() -> Iterator[Result]:
    rounds = [[in_fresh_process(_timed, job) for job in (_ours, _empty)] for _ in range(5)]
    ours, empty = (min(seconds for seconds, _ in job) for job in zip(*rounds, strict=True))
    for dtype, count in counts_of(cubin=rounds[0][0][1]).items():
        work = f"An element of a contiguous `normal_`, {dtype}"
        yield Result(work, count, "instructions", limit=TORCH_INSTRUCTIONS)
    work = "Import Triton and compile, with an empty cache"
    yield Result(work, ours, "s", "an empty kernel", empty, within=COMPILE_TARGET)


def counts_of(cubin: bytes) -> dict[str, float]:
    code, lanes = disassemble(cubin), TARGETS["sm_90"][2]
    turns = geometry_of((2**24,), (1,), (1,), False, True, lanes).turns
    return {
        dtype: instructions_per_element(code, store, turns, lanes)
        for dtype, store in STORES.items()
    }


def _timed(job: Callable[[str], Any]) -> tuple[float, bytes]:
    """Processor time, with that of the assembler, which is a program of its own."""
    with tempfile.TemporaryDirectory() as cache, paused_collector():  # as on first use
        start = sum(os.times()[:4])
        kernel = job(cache)
        return sum(os.times()[:4]) - start, kernel.asm["cubin"]


def _ours(cache: str) -> Any:
    return compile_for("sm_90", cache, [Case((4096,), (1,), (1,))])[0]


def _empty(cache: str) -> Any:
    import triton

    aim_at("sm_90", cache)
    return triton.jit(_nothing).warmup(0, grid=(1,), enable_fp_fusion=False)


def _nothing(unused):
    pass
