"""The native backend: hand a CPU tensor's memory to the C++ kernel."""

import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from shardinit.kernels.job import Job
from shardinit.kernels.library import PATHS, load_library, supported_paths
from shardinit.stream.coefficients import BODY, LOG, TAIL, TAIL_SHIFT, TAIL_START
from shardinit.stream.forms import CURVE_DEGREE, FORMS, Formula, scalars_of

DTYPES = ("int32", "float32", "bfloat16", "float16", "float64")
_MOST_SCALARS = 6 + CURVE_DEGREE + 1


def fill_(out: Tensor, job: Job, path: str | None = None) -> None:
    """Fill `out` on torch's number of threads. `path` is by default the fastest supported."""
    paths = supported_paths()
    if path is not None and path not in paths:
        raise ValueError(f"path must be one that this processor runs, {paths}, not {path!r}.")
    row_starts = None if job.row_starts is None else job.row_starts.contiguous()
    call = struct.pack(  # `Call` in native/draw.cpp
        f"{7 + 3 * out.dim()}Q",
        out.data_ptr(),
        job.key,
        job.start,
        0 if row_starts is None else row_starts.data_ptr(),
        PATHS.index(path or paths[-1]),
        torch.get_num_threads(),
        out.dim(),
        *out.shape,
        *out.stride(),
        *job.steps,
    )
    _entry_point()(pack_formula(job.formula), call)


@functools.lru_cache(maxsize=4096)
def pack_formula(formula: Formula) -> bytes:
    """`Formula` in native/draw.h."""
    scalars = scalars_of(formula.form)
    padding = [0.0] * (_MOST_SCALARS - len(scalars))
    floats = (*LOG, *BODY, *TAIL, TAIL_START, TAIL_SHIFT, *scalars, *padding)
    codes = FORMS.index(type(formula.form)), DTYPES.index(formula.dtype)
    return struct.pack(f"2d2i{len(floats)}f", formula.low, formula.high, *codes, *floats)


@functools.cache
def _entry_point() -> Callable[[bytes, bytes], None]:
    function = load_library().shardinit_draw
    function.restype = None
    return function
