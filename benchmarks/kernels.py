"""The cost of one element on the CPU, through the public functions, in memory already touched."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch.nn import init as torch_init

from benchmarks.kernel_peers import mkl_normal
from benchmarks.results import Result
from benchmarks.timing import best_times, threads
from shardinit import Key, Window, fingerprint, init
from shardinit.kernels import native
from shardinit.kernels.job import Job
from shardinit.kernels.library import supported_paths
from shardinit.stream import Normal
from shardinit.stream.formula import formula_of

SHAPE = (4096, 4096)  # 64 MiB of float32, more than the caches hold
ELEMENTS = SHAPE[0] * SHAPE[1]
KEY = Key(0, "weight")

# The initialiser, its arguments, the dtype, and the least ratio to torch.
AGAINST_TORCH = (
    ("normal_", {}, torch.float32, 2.5),
    ("normal_", {}, torch.bfloat16, 2.5),
    ("uniform_", {}, torch.float32, 4),
    ("trunc_normal_", {"std": 0.02}, torch.float32, 5),
    ("trunc_normal_", {}, torch.float32, 40),
)


def run() -> Iterator[Result]:
    with threads(1):
        yield from _against_torch()
        yield from _against_others()
        yield from _beside_a_whole_draw()
        yield from _slower_paths()
    with threads(2):
        out = torch.zeros(SHAPE)
        rivals = {"ours": partial(init.normal_, out, key=KEY), "torch": out.normal_}
        cost = _costs(rivals, rounds=15, clock=time.perf_counter)
        yield Result(
            "`normal_`, two threads", cost["ours"], "ns", "torch", cost["torch"], faster=4.5
        )


def _against_torch() -> Iterator[Result]:
    for name, arguments, dtype, target in AGAINST_TORCH:
        out = torch.zeros(SHAPE, dtype=dtype)
        ours = partial(getattr(init, name), out, **arguments, key=KEY)
        cost = _costs({"ours": ours, "torch": partial(getattr(torch_init, name), out, **arguments)})
        call = ", ".join(f"{argument}={value}" for argument, value in arguments.items())
        work = f"`{name}({call})`, {_name(dtype)}"
        yield Result(work, cost["ours"], "ns", "torch", cost["torch"], faster=target)


def _against_others() -> Iterator[Result]:
    out, narrow = torch.zeros(SHAPE), torch.zeros(SHAPE, dtype=torch.bfloat16)
    generator = np.random.default_rng(0)

    def numpy_normal() -> None:
        generator.standard_normal(dtype=np.float32, out=out.numpy())

    def numpy_uniform() -> None:
        generator.random(dtype=np.float32, out=out.numpy())

    rivals = {
        "float32": partial(init.normal_, out, key=KEY),
        "bfloat16": partial(init.normal_, narrow, key=KEY),
        "uniform": partial(init.uniform_, out, key=KEY),
        "numpy normal": numpy_normal,
        "numpy uniform": numpy_uniform,
        "fill_": partial(out.fill_, 1),
    }
    if mkl := mkl_normal():
        rivals["mkl"] = partial(mkl, out)
    cost = _costs(rivals)
    for dtype in ("float32", "bfloat16") if mkl else ():
        work, peer = f"`normal_()`, {dtype}", "MKL, float32"
        yield Result(work, cost[dtype], "ns", peer, cost["mkl"], faster=1)
    yield Result("`normal_()`, float32", cost["float32"], "ns", "NumPy", cost["numpy normal"])
    yield Result("`uniform_()`, float32", cost["uniform"], "ns", "NumPy", cost["numpy uniform"])
    yield Result("`normal_()`, float32", cost["float32"], "ns", "`fill_`, the limit", cost["fill_"])


def _beside_a_whole_draw() -> Iterator[Result]:
    for dtype in (torch.float32, torch.bfloat16):
        out = torch.zeros(SHAPE, dtype=dtype)
        columns = out.view(-1, 64)
        window = Window((len(columns), 4096), (0, 1024))
        rivals = {
            "whole": partial(init.normal_, out, key=KEY),
            "window": partial(init.normal_, columns, key=KEY, window=window),
            "fingerprint": partial(fingerprint, out),
        }
        cost = _costs(rivals)
        whole = "ns", "our whole `normal_`", cost["whole"]
        yield Result(
            f"A window 64 columns wide, {_name(dtype)}", cost["window"], *whole, within=1.5
        )
        yield Result(f"`fingerprint`, {_name(dtype)}", cost["fingerprint"], *whole, within=2)


def _slower_paths() -> Iterator[Result]:
    """What a processor with fewer instructions would run. Torch keeps its best."""
    out = torch.zeros(SHAPE)
    job = Job(formula_of(Normal(0, 1), "float32"), KEY.value, 0, out.stride())
    paths = supported_paths()[-2::-1]
    rivals = {path: partial(native.fill_, out, job, path) for path in paths}
    cost = _costs(rivals | {"torch": out.normal_})
    for path in paths:
        work = f"`normal_()`, float32, held to the {path} path"
        target = None if path == "plain" else 2.5
        yield Result(work, cost[path], "ns", "torch", cost["torch"], faster=target)


def _costs(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 7,
    clock: Callable[[], float] = time.thread_time,
) -> dict[str, float]:
    """Nanoseconds for each element."""
    times = best_times(rivals, rounds, clock)
    return {name: seconds * 1e9 / ELEMENTS for name, seconds in times.items()}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
