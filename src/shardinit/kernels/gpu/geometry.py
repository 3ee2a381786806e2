"""Lay a strided tensor out over a grid of Triton programs."""

import functools
import math
from dataclasses import dataclass, replace

BLOCKS_LOG2 = 9
BLOCKS = 1 << BLOCKS_LOG2
"""Philox blocks, of four words each, in one program."""
OUTER_DIMS = 3


@dataclass(frozen=True)
class Dim:
    size: int
    stride: int
    step: int


_UNIT = Dim(1, 0, 0)


@dataclass(frozen=True)
class Geometry:
    """A program fills `2**shift` blocks along `column`, in each of `BLOCKS >> shift` rows."""

    column: Dim
    """Consecutive global indices."""
    row: Dim
    outer: tuple[Dim, ...]
    """A program has one place along each of these."""
    shift: int
    across: int
    down: int
    aligned: bool
    """Whether each block is four neighbours in memory, which one instruction can store."""

    @property
    def programs(self) -> int:
        return self.across * self.down * math.prod(dim.size for dim in self.outer)


@functools.lru_cache(maxsize=1024)
def geometry_of(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    steps: tuple[int, ...],
    gathers: bool,
    starts_aligned: bool,
) -> Geometry:
    """With `gathers`, dim 0 is the row. `starts_aligned` holds for both address and index."""
    given = list(map(Dim, shape, strides, steps))
    dims = _merge(given[1:] if gathers else given)
    column = _take(dims, [dim for dim in dims if dim.step == 1])
    crosswise = bool(dims) and dims[0].stride < column.stride  # as in a transposed tensor
    if gathers:
        row, crosswise = given[0], False
    else:
        row = _take(dims, dims if crosswise else sorted(dims, key=lambda dim: -dim.size))

    others = [dim for dim in (row, *dims) if dim.size > 1]
    on_blocks = starts_aligned and not gathers and all(dim.step % 4 == 0 for dim in others)
    dense = column.stride == 1 and column.size % 4 == 0
    aligned = on_blocks and dense and all(dim.stride % 4 == 0 for dim in others)
    pitch = _divide_up(column.size + (0 if on_blocks else 3), 4)

    def grid(shift: int) -> tuple[int, int]:
        return _divide_up(pitch, 1 << shift), _divide_up(row.size, BLOCKS >> shift)

    # Neighbouring threads should write neighbouring memory, with few threads idle.
    least = 0 if crosswise else min(3, pitch.bit_length() - 1)
    shifts = range(least, BLOCKS_LOG2 + 1)
    fewest = min(math.prod(grid(shift)) for shift in shifts)
    good = [shift for shift in shifts if math.prod(grid(shift)) <= 1.1 * fewest]
    shift = good[0] if crosswise else good[-1]
    outer = (*dims, *[_UNIT] * (OUTER_DIMS - len(dims)))
    return Geometry(column, row, outer, shift, *grid(shift), aligned)


def _merge(dims: list[Dim]) -> list[Dim]:
    """The fewest dims that cover the same elements, by rising stride."""
    merged: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim.size > 1), key=lambda dim: dim.stride):
        last = merged[-1] if merged else _UNIT
        if (dim.stride, dim.step) == (last.stride * last.size, last.step * last.size):
            merged[-1] = replace(last, size=last.size * dim.size)
        else:
            merged.append(dim)
    return merged


def _take(dims: list[Dim], candidates: list[Dim]) -> Dim:
    """Remove the first candidate from `dims` and return it."""
    return dims.pop(dims.index(candidates[0])) if candidates else _UNIT


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)
