"""The native backend: hand a CPU tensor's memory to the C++ kernel."""

import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from shardinit.kernels.job import Job
from shardinit.kernels.library import PATHS, load_library, supported_paths
from shardinit.stream.coefficients import BODY, LOG, TAIL, TAIL_SHIFT, TAIL_START
from shardinit.stream.forms import Formula, scalars_of


def fill_(out: Tensor, job: Job, path: str | None = None) -> None:
    """Fill `out` on torch's number of threads. `path` is by default the fastest supported."""
    paths = supported_paths()
    if path is not None and path not in paths:
        raise ValueError(f"path must be one that this processor runs, {paths}, not {path!r}.")
    if job.row_starts is not None:
        job = job._replace(row_starts=job.row_starts.contiguous())
    _entry_point()(pack_formula(job.formula), pack_call(out, job, path or paths[-1]))


def pack_call(out: Tensor, job: Job, path: str) -> bytes:
    """`Call` in native/draw.cpp."""
    return struct.pack(
        f"{7 + 3 * out.dim()}Q",
        out.data_ptr(),
        job.key,
        job.start,
        0 if job.row_starts is None else job.row_starts.data_ptr(),
        PATHS.index(path),
        torch.get_num_threads(),
        out.dim(),
        *out.shape,
        *out.stride(),
        *job.steps,
    )


@functools.lru_cache(maxsize=4096)
def pack_formula(formula: Formula) -> bytes:
    """`Formula` in native/draw.h."""
    floats = (*LOG, *BODY, *TAIL, TAIL_START, TAIL_SHIFT, *scalars_of(formula.form))
    return struct.pack(f"2d2i{len(floats)}f", formula.low, formula.high, *formula.codes, *floats)


@functools.cache
def _entry_point() -> Callable[[bytes, bytes], None]:
    function = load_library().shardinit_draw
    function.restype = None
    return function
