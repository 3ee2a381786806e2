"""Launch the Triton kernel on a tensor: no scratch and no host sync."""

import contextlib
import functools
import math
import struct
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from shardinit.kernels.gpu import is_interpreted
from shardinit.kernels.gpu.geometry import LONGEST_DIM, OUTER_DIMS, Geometry, geometry_of
from shardinit.kernels.gpu.kernel import draw
from shardinit.kernels.interface import KernelArgs
from shardinit.stream import Formula, forms, scalars_of

OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False, "num_warps": 1, "num_stages": 1}
# The threads of a warp. The interpreter takes as long for a wide turn as for a narrow one.
LANES = 512 if is_interpreted() else 64 if torch.version.hip else 32
_MOST_PROGRAMS = 2**23  # HIP counts a grid's threads in 32 bits
_launched_on: set[torch.device] = set()


def fill_(out: Tensor, args: KernelArgs) -> None:
    """Fill `out` in one launch, or in several past five unmergeable dims or 2**30 elements."""
    geometry = geometry_for(out, args)
    is_long = max(geometry.column.size, geometry.row.size) > LONGEST_DIM
    if is_long or len(geometry.outer) > OUTER_DIMS or geometry.programs > _MOST_PROGRAMS:
        for part, part_args in _halves(out, args):
            fill_(part, part_args)
        return
    if args.row_starts is not None:
        args = args._replace(row_starts=args.row_starts.contiguous())
    with (
        torch.cuda.device(out.device) if out.is_cuda else contextlib.nullcontext(),
        contextlib.nullcontext() if out.device in _launched_on else compiling_quickly(),
    ):
        draw[(geometry.programs,)](*arguments_for(out, args, geometry), **OPTIONS)
    _launched_on.add(out.device)


@contextlib.contextmanager
def compiling_quickly() -> Iterator[None]:
    """Leave out the line numbers for profilers, which take a seventh of the compiler's time."""
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True
        yield


def _halves(out: Tensor, args: KernelArgs) -> Iterator[tuple[Tensor, KernelArgs]]:
    """Yield the halves of `out`, cut across its largest stride so that neighbours stay together."""
    dim = max(range(out.dim()), key=lambda dim: (out.shape[dim] > 1, out.stride(dim)))
    half = out.shape[dim] // 2
    for first, size in ((0, half), (half, out.shape[dim] - half)):
        row_starts = args.row_starts
        if dim == 0 and row_starts is not None:
            row_starts = row_starts.narrow(0, first, size)
        start = args.start + first * args.steps[dim]
        yield out.narrow(dim, first, size), args._replace(start=start, row_starts=row_starts)


def geometry_for(out: Tensor, args: KernelArgs) -> Geometry:
    aligned = args.start % 4 == 0 and out.data_ptr() % (4 * out.element_size()) == 0
    aligned &= out.dtype != torch.float64  # no instruction stores four of those
    gathers = args.row_starts is not None
    return geometry_of(tuple(out.shape), out.stride(), tuple(args.steps), gathers, aligned, LANES)


def arguments_for(out: Tensor, args: KernelArgs, geometry: Geometry) -> tuple[Any, ...]:
    column, row, (first, second, third) = geometry.column, geometry.row, geometry.outer
    size = out.element_size()
    rows, blocks = (LANES >> geometry.shift, 0) if geometry.moves_down else (0, 1 << geometry.shift)
    return (
        *(out.data_ptr(), 0 if args.row_starts is None else args.row_starts.data_ptr()),
        *_numbers(args.formula),
        *(args.key % 2**32, args.key >> 32, args.start),
        *(column.size, column.stride * size),
        *(row.size, row.stride * size, row.step),
        *(first.size, first.stride * size, first.step),
        *(second.size, second.stride * size, second.step),
        *(third.stride * size, third.step),
        *(int(geometry.aligned), geometry.shift, geometry.turns, geometry.across, geometry.down),
        *(rows, 4 * blocks),
        (rows * row.stride + 4 * blocks * column.stride) * size,
        rows * row.step // 4 % 2**62 + blocks,
        LANES,
    )


@functools.lru_cache(maxsize=4096)
def _numbers(formula: Formula) -> tuple[int, int, tuple[float, ...], int, int, int]:
    """Return the kernel's scalars. Bounds go as bits, since Triton passes a float as float32."""
    low_bits, high_bits = struct.unpack("2q", struct.pack("2d", formula.low, formula.high))
    is_bounded = math.isfinite(formula.low) or math.isfinite(formula.high)
    clamps = is_bounded and formula.dtype != "float64"  # that is clamped once it is widened
    scalars = scalars_of(formula.form)
    if isinstance(formula.form, forms.Narrow):  # its curve goes where that of a `Tail` is
        scalars = (*scalars[:2], *scalars[-4:], *scalars[2:-4])
    return *formula.codes, scalars, int(clamps), low_bits, high_bits
