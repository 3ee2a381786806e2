"""Launch the Triton kernel on a tensor: no scratch and no host sync."""

import contextlib
import functools
import math
import struct
from typing import Any

import torch
from torch import Tensor

from shardinit.kernels.gpu.geometry import OUTER_DIMS, Geometry, geometry_of
from shardinit.kernels.gpu.kernel import draw
from shardinit.kernels.interface import KernelArgs, in_chunks
from shardinit.stream import Formula, scalars_of

OPTIONS = {"enable_fp_fusion": False, "num_warps": 4}
_MOST_PROGRAMS = 2**23  # HIP counts a grid's threads in 32 bits


def fill_(out: Tensor, args: KernelArgs) -> None:
    """One launch, unless `out` has over five dims that do not merge, or some 2**34 elements."""
    geometry = geometry_for(out, args)
    if len(geometry.outer) > OUTER_DIMS or geometry.programs > _MOST_PROGRAMS:
        for part, part_args in in_chunks(out, args, out.numel() // 2):
            fill_(part, part_args)
        return
    if args.row_starts is not None:
        args = args._replace(row_starts=args.row_starts.contiguous())
    with torch.cuda.device(out.device) if out.is_cuda else contextlib.nullcontext():
        draw[(geometry.programs,)](*arguments_for(out, args, geometry), **OPTIONS)


def geometry_for(out: Tensor, args: KernelArgs) -> Geometry:
    aligned = args.start % 4 == 0 and out.data_ptr() % (4 * out.element_size()) == 0
    gathers = args.row_starts is not None
    return geometry_of(tuple(out.shape), out.stride(), tuple(args.steps), gathers, aligned)


def arguments_for(out: Tensor, args: KernelArgs, geometry: Geometry) -> tuple[Any, ...]:
    column, row, (first, second, third) = geometry.column, geometry.row, geometry.outer
    return (
        *(out.data_ptr(), 0 if args.row_starts is None else args.row_starts.data_ptr()),
        *_numbers(args.formula),
        *(args.key, args.start),
        *(column.size, column.stride),
        *(row.size, row.stride, row.step),
        *(first.size, first.stride, first.step),
        *(second.size, second.stride, second.step),
        *(third.stride, third.step),
        *(geometry.shift, geometry.across, geometry.down, int(geometry.aligned)),
    )


@functools.lru_cache(maxsize=4096)
def _numbers(formula: Formula) -> tuple[int, int, tuple[float, ...], int, int, int]:
    """Triton passes a Python float as float32, so the float64 bounds travel as their bits."""
    low_bits, high_bits = struct.unpack("2q", struct.pack("2d", formula.low, formula.high))
    clamps = math.isfinite(formula.low) or math.isfinite(formula.high)
    return *formula.codes, scalars_of(formula.form), int(clamps), low_bits, high_bits
