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
from shardinit.kernels.interface import KernelArgs
from shardinit.kernels.library import supported_paths
from shardinit.stream import Distribution, Normal, TruncNormal, Uniform
from shardinit.stream.formula import formula_of

SHAPE = (4096, 4096)  # 64 MiB of float32, more than the caches hold
ELEMENTS = SHAPE[0] * SHAPE[1]
KEY = Key(0, "weight")

# The initialiser, its arguments, what it draws, the dtype, and the least ratio to torch.
AGAINST_TORCH = (
    ("normal_", {}, Normal(0, 1), "float32", 4.2),
    ("normal_", {}, Normal(0, 1), "bfloat16", 2.5),
    ("uniform_", {}, Uniform(0, 1), "float32", 4),
    ("trunc_normal_", {"std": 0.02}, TruncNormal(0, 0.02, -2, 2), "float32", 5),
    ("trunc_normal_", {}, TruncNormal(0, 1, -2, 2), "float32", 40),
)


def run() -> Iterator[Result]:
    with threads(1):
        yield from _against_torch()
        yield from _against_others()
        yield from _beside_a_whole_draw()
        yield from _transposed()
    with threads(2):
        out = torch.zeros(SHAPE)
        rivals = {"ours": partial(init.normal_, out, key=KEY), "torch": out.normal_}
        cost = _costs(rivals, rounds=15, clock=time.perf_counter)
        yield Result(
            "`normal_()`, float32, two threads",
            cost["ours"],
            "ns",
            "torch",
            cost["torch"],
            faster=4.5,
        )
    with threads(1):
        yield from _slow_cases()


def _against_torch() -> Iterator[Result]:
    """With AVX-512, also what a processor without it would run. Torch keeps its best."""
    for name, arguments, distribution, dtype, target in AGAINST_TORCH:
        out = torch.zeros(SHAPE, dtype=getattr(torch, dtype))
        call = ", ".join(f"{argument}={value}" for argument, value in arguments.items())
        work = f"`{name}({call})`, {dtype}"
        ours = {work: partial(getattr(init, name), out, **arguments, key=KEY)}
        if "avx512" in supported_paths():
            ours[f"{work}, held to AVX2"] = _on_path("avx2", out, distribution)
        cost = _costs(ours | {"torch": partial(getattr(torch_init, name), out, **arguments)})
        for row in ours:
            yield Result(row, cost[row], "ns", "torch", cost["torch"], faster=target)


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


def _transposed() -> Iterator[Result]:
    out, best = torch.zeros(SHAPE), supported_paths()[-1]
    for path in (best, "avx2") if best == "avx512" else (best,):
        views = {"transposed": out.t(), "whole": out}
        cost = _costs({name: _on_path(path, view, Normal(0, 1)) for name, view in views.items()})
        work = "`normal_()`, transposed" + ("" if path == best else ", held to AVX2")
        whole = "ns", "our whole `normal_`", cost["whole"]
        yield Result(work, cost["transposed"], *whole, within=1.7 if path == "avx2" else None)


def _slow_cases() -> Iterator[Result]:
    """They have no target, but a user may meet them."""
    out = torch.zeros(SHAPE)
    ours = {
        "`trunc_normal_(a=5, b=6)`": partial(init.trunc_normal_, out, a=5, b=6, key=KEY),
        "`normal_()`, held to the plain path": _on_path("plain", out, Normal(0, 1)),
    }
    cost = _costs(ours | {"torch": out.normal_}, rounds=3)
    for row in ours:
        yield Result(row, cost[row], "ns", "torch's whole `normal_`", cost["torch"])


def _on_path(path: str, out: torch.Tensor, distribution: Distribution) -> Callable[[], None]:
    job = KernelArgs(formula_of(distribution, _name(out.dtype)), KEY.value, 0, (SHAPE[1], 1))
    return partial(native.fill_, out, job, path)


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
