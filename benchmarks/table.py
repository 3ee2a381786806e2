"""One rank's eighth of a 150M x 64 embedding table, from a config string, on one thread."""

import re
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.results import Result
from benchmarks.timing import best_times, threads
from shardinit import Key, Window, create_init_fn, init, init_rows_
from tests.support.memory import MiB, peak_growth

GLOBAL_ROWS, COLUMNS, RANKS = 150_000_000, 64, 8
STD = 0.0125
KEY = Key(0, "table")
INIT_FN = create_init_fn(f"nn.init.trunc_normal_,mean=0.0,std={STD}")

_PROBE_ROWS = 2**19
_HEADROOM = 2**30


class Cost(NamedTuple):
    seconds: float
    extra_bytes: int
    sigmas: float


def run() -> Iterator[Result]:
    rows = GLOBAL_ROWS // RANKS
    window = Window((GLOBAL_ROWS, COLUMNS), (GLOBAL_ROWS - rows, 0))
    if _available_bytes() < rows * COLUMNS * 4 + _HEADROOM:
        raise MemoryError("The shard needs 5.5 GiB of free memory.")
    shard = torch.zeros(rows, COLUMNS)
    with threads(1), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        ours = _cost(partial(INIT_FN, key=KEY, window=window), shard)
        redraw = _redraw_seconds(shard, window)
        peer, theirs = _torchs_cost(shard)
        old = _cost(partial(init.legacy_trunc_normal_, std=STD), shard)
    old_peer = "torch 2.11's sampler"
    yield Result("Fill 4.5 GiB", ours.seconds, "s", peer, theirs.seconds)
    yield Result("Fill 4.5 GiB", ours.seconds, "s", old_peer, old.seconds)
    extra = ours.extra_bytes / MiB
    yield Result("Extra memory", extra, "MiB", peer, theirs.extra_bytes / MiB, limit=16)
    yield Result("Largest value", ours.sigmas, "sigma", old_peer, old.sigmas, limit=6.5)
    yield Result("`init_rows_`, 10,000 rows", redraw * 1e3, "ms", "the fill", ours.seconds * 1e3)


def _cost(fill_: Callable[[torch.Tensor], object], shard: torch.Tensor) -> Cost:
    fill_(shard[:1000])  # loads code
    with peak_growth() as growth:
        start = time.thread_time()
        fill_(shard)
        seconds = time.thread_time() - start
    low, high = shard.aminmax()
    return Cost(seconds, growth.bytes, max(-low.item(), high.item()) / STD)


def _torchs_cost(shard: torch.Tensor) -> tuple[str, Cost]:
    """Its masks grow with the tensor. Where they would not fit, scale up the cost of a part."""
    fill_ = partial(torch.nn.init.trunc_normal_, std=STD)
    probe, scale = _cost(fill_, shard[:_PROBE_ROWS]), len(shard) / _PROBE_ROWS
    if _available_bytes() > 1.5 * scale * probe.extra_bytes + _HEADROOM:
        return "torch", _cost(fill_, shard)
    scaled = Cost(scale * probe.seconds, round(scale * probe.extra_bytes), probe.sigmas)
    return f"torch, scaled up from {_PROBE_ROWS:,} rows", scaled


def _redraw_seconds(shard: torch.Tensor, window: Window) -> float:
    rows = torch.randint(len(shard), (10_000,)) + window.offsets[0]
    redraw = partial(init_rows_, shard, rows, INIT_FN, key=KEY, window=window)
    return best_times({"ours": redraw}, clock=time.thread_time)["ours"]


def _available_bytes() -> int:
    """What the machine has free, or what a container's limit leaves if that is less."""
    free = int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1]) * 1024
    limit, used = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory.current")
    if limit.exists() and limit.read_text().strip() != "max":
        return min(free, int(limit.read_text()) - int(used.read_text()))
    return free
