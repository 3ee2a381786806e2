"""The native backend: hand a CPU tensor's memory to the C++ kernel."""

import functools
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from shardinit.kernels.interface import KernelArgs
from shardinit.kernels.library import PATHS, load_library, supported_paths
from shardinit.stream import BODY, LOG, TAIL, TAIL_SHIFT, TAIL_START, Formula, scalars_of


def fill_(out: Tensor, args: KernelArgs, path: str | None = None) -> None:
    """Fill `out` on torch's number of threads. `path` is by default the fastest supported."""
    paths = supported_paths()
    if path is not None and path not in paths:
        raise ValueError(f"path must be one that this processor runs, {paths}, not {path!r}.")
    if args.row_starts is not None:
        args = args._replace(row_starts=args.row_starts.contiguous())
    _entry_point()(pack_formula(args.formula), pack_call(out, args, path or paths[-1]))


def pack_call(out: Tensor, args: KernelArgs, path: str) -> bytes:
    """Return the bytes of the struct `Call` in native/draw.cpp."""
    return struct.pack(
        f"{7 + 3 * out.dim()}Q",
        out.data_ptr(),
        args.key,
        args.start,
        0 if args.row_starts is None else args.row_starts.data_ptr(),
        PATHS.index(path),
        torch.get_num_threads(),
        out.dim(),
        *out.shape,
        *out.stride(),
        *args.steps,
    )


@functools.lru_cache(maxsize=4096)
def pack_formula(formula: Formula) -> bytes:
    """Return the bytes of the struct `Formula` in native/draw.h."""
    floats = (*LOG, *BODY, *TAIL, TAIL_START, TAIL_SHIFT, *scalars_of(formula.form))
    return struct.pack(f"2d2i{len(floats)}f", formula.low, formula.high, *formula.codes, *floats)


@functools.cache
def _entry_point() -> Callable[[bytes, bytes], None]:
    function = load_library().shardinit_draw
    function.restype = None
    return function
