"""Lay a strided tensor out over a grid of Triton programs.

A program is one warp. In each *turn* of its loop, every *lane* makes one Philox block: four
elements with consecutive global indices.
"""

import functools
import math
from dataclasses import dataclass, replace

OUTER_DIMS = 3
LONGEST_DIM = 2**30
"""The kernel counts rows and columns in 32 bits."""
_BLOCKS_PER_PROGRAM = 1024  # enough that finding its place is a small part of its work


@dataclass(frozen=True)
class Dim:
    size: int
    stride: int
    step: int


_UNIT = Dim(1, 0, 0)


@dataclass(frozen=True)
class Geometry:
    """A turn fills `2**shift` blocks along `column`, in each of `lanes >> shift` rows."""

    column: Dim
    """Consecutive global indices."""
    row: Dim
    outer: tuple[Dim, ...]
    """A program has one place along each of these."""
    aligned: bool
    """Whether each block is four neighbours in memory, which one instruction can store."""
    shift: int
    turns: int
    moves_down: bool
    """Whether the next turn takes the next rows, and not the next columns."""
    across: int
    down: int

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
    lanes: int,
) -> Geometry:
    """Return the cheapest way to lay a tensor out over programs.

    With `gathers`, each index of dim 0 has a start of its own, so dim 0 is the row.
    `starts_aligned` says that the first address and the first index are both on a block of four.
    """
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
    outer = (*dims, *[_UNIT] * (OUTER_DIMS - len(dims)))

    def tiled(shift: int, moves_down: bool) -> Geometry:
        grid = [_divide_up(pitch, 1 << shift), _divide_up(row.size, lanes >> shift)]
        programs = _divide_up(grid[moves_down], _BLOCKS_PER_PROGRAM // lanes)
        turns, grid[moves_down] = _divide_up(grid[moves_down], programs), programs
        return Geometry(column, row, outer, aligned, shift, turns, moves_down, *grid)

    # Neighbouring lanes should write neighbouring memory, with few lanes idle.
    shifts = range(0 if crosswise else min(3, pitch.bit_length() - 1), lanes.bit_length())
    choices = [
        tiled(shift, moves_down)
        for shift in (shifts if crosswise else reversed(shifts))
        for moves_down in (False, True)
        # Each lane must move by whole blocks, and all by the same number.
        if not moves_down or (not gathers and (lanes >> shift) * row.step % 4 == 0)
    ]
    least = min(map(_cost, choices))
    return next(choice for choice in choices if _cost(choice) <= 1.1 * least)


def _cost(geometry: Geometry) -> int:
    """Return the cost in turns. Starting a program takes about as many instructions as one turn."""
    return geometry.programs * (geometry.turns + 1)


def _merge(dims: list[Dim]) -> list[Dim]:
    """Return the fewest dims that cover the same elements, by rising stride."""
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
