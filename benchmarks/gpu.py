"""The cost of one element on a CUDA or ROCm device."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import init as torch_init

import shardinit
from benchmarks.results import Result
from benchmarks.timing import best_times

SHAPE = (2**14, 2**14)
CALLS = 10  # in a row, so that the device hides the cost of a launch
KEY = shardinit.Key(0, "weight")


def run() -> Iterator[Result]:
    shardinit.warmup("cuda")
    for dtype in ("float32", "bfloat16"):
        out = torch.zeros(SHAPE, dtype=getattr(torch, dtype), device="cuda")
        for name, target in (("normal_", 1), ("uniform_", None), ("trunc_normal_", None)):
            rivals = {
                "ours": partial(_repeat, getattr(shardinit.init, name), out, key=KEY),
                "torch": partial(_repeat, getattr(torch_init, name), out),
            }
            ours, theirs = (t * 1e12 / CALLS / out.numel() for t in best_times(rivals).values())
            yield Result(f"`{name}()`, {dtype}", ours, "ps", "torch", theirs, faster=target)


def _repeat(fill_: Callable[..., object], out: torch.Tensor, **options: object) -> None:
    for _ in range(CALLS):
        fill_(out, **options)
    torch.cuda.synchronize()
