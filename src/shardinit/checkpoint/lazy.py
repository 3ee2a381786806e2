"""Tensors that are read one window at a time, and the ways to rearrange them without reading.

Each rearrangement turns a window of its result into windows of its inputs, and hands them views
of the same output. So a rank that holds two of 256 stacked experts reads those two.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.layout import Chunk

Index = tuple[int, ...]

_STAGING_BYTES = 4 * 2**20
_WORTH_A_READ_BYTES = 64 * 2**10


class Lazy(ABC):
    """A tensor whose values are somewhere else."""

    @property
    @abstractmethod
    def shape(self) -> Index:
        """The global shape."""

    @abstractmethod
    def read_(self, out: Tensor, offsets: Index) -> None:
        """Overwrite `out`, which is not empty, with the window at `offsets`, cast to its dtype."""

    def leaves(self) -> Iterator["Lazy"]:
        """The tensors that this one is arranged from."""
        yield self


@dataclass(frozen=True, eq=False)
class Held(Lazy):
    """A tensor that is in memory."""

    tensor: Tensor

    @property
    def shape(self) -> Index:
        return tuple(self.tensor.shape)

    def read_(self, out: Tensor, offsets: Index) -> None:
        copy_(out, self.tensor.detach()[Chunk(offsets, tuple(out.shape)).slices])


@dataclass(frozen=True)
class _Rearranged(Lazy):
    base: Lazy

    def leaves(self) -> Iterator[Lazy]:
        return self.base.leaves()


@dataclass(frozen=True)
class Permuted(_Rearranged):
    """`base.permute(dims)`."""

    dims: Index

    @cached_property
    def shape(self) -> Index:
        return tuple(self.base.shape[dim] for dim in self.dims)

    def read_(self, out: Tensor, offsets: Index) -> None:
        inverse = [self.dims.index(dim) for dim in range(len(self.dims))]
        self.base.read_(out.permute(inverse), tuple(offsets[dim] for dim in inverse))


@dataclass(frozen=True)
class Narrowed(_Rearranged):
    """`base.narrow(dim, start, length)`."""

    dim: int
    start: int
    length: int

    @cached_property
    def shape(self) -> Index:
        return _spliced(self.base.shape, self.dim, 1, self.length)

    def read_(self, out: Tensor, offsets: Index) -> None:
        self.base.read_(out, _spliced(offsets, self.dim, 1, offsets[self.dim] + self.start))


@dataclass(frozen=True)
class Concatenated(Lazy):
    """`torch.cat(parts, dim)`."""

    parts: tuple[Lazy, ...]
    dim: int

    @cached_property
    def shape(self) -> Index:
        size = sum(part.shape[self.dim] for part in self.parts)
        return _spliced(self.parts[0].shape, self.dim, 1, size)

    def read_(self, out: Tensor, offsets: Index) -> None:
        dim, edge = self.dim, -offsets[self.dim]  # where the next part begins in `out`
        for part in self.parts:
            start, stop = max(edge, 0), min(edge + part.shape[dim], out.shape[dim])
            if start < stop:
                inner = _spliced(offsets, dim, 1, start - edge)
                part.read_(out.narrow(dim, start, stop - start), inner)
            edge += part.shape[dim]

    def leaves(self) -> Iterator[Lazy]:
        for part in self.parts:
            yield from part.leaves()


@dataclass(frozen=True)
class _Resqueezed(_Rearranged):
    """`base` with dims of size 1 added or removed."""

    sizes: Index

    @property
    def shape(self) -> Index:
        return self.sizes

    def read_(self, out: Tensor, offsets: Index) -> None:
        kept = (dim for dim, size in enumerate(self.sizes) if size != 1)
        dims = [None if size == 1 else next(kept) for size in self.base.shape]
        self.base.read_(
            out.view([1 if dim is None else out.shape[dim] for dim in dims]),
            tuple(0 if dim is None else offsets[dim] for dim in dims),
        )


@dataclass(frozen=True)
class _Flattened(_Rearranged):
    """`base.flatten(dim, dim + 1)`."""

    dim: int

    @cached_property
    def shape(self) -> Index:
        sizes = self.base.shape
        return _spliced(sizes, self.dim, 2, sizes[self.dim] * sizes[self.dim + 1])

    def read_(self, out: Tensor, offsets: Index) -> None:
        dim, width, done = self.dim, self.base.shape[self.dim + 1], 0
        while left := out.shape[dim] - done:  # the end of a row, whole rows, the start of a row
            row, column = divmod(offsets[dim] + done, width)
            whole_rows = column == 0 and left >= width
            sizes = (left // width, width) if whole_rows else (1, min(left, width - column))
            part = out.narrow(dim, done, math.prod(sizes)).unflatten(dim, sizes)
            self.base.read_(part, _spliced(offsets, dim, 1, row, column))
            done += math.prod(sizes)


@dataclass(frozen=True)
class _Unflattened(_Rearranged):
    """`base.unflatten(dim, (-1, width))`."""

    dim: int
    width: int

    @cached_property
    def shape(self) -> Index:
        rows = self.base.shape[self.dim] // self.width
        return _spliced(self.base.shape, self.dim, 1, rows, self.width)

    def read_(self, out: Tensor, offsets: Index) -> None:
        dim = self.dim
        (row, column), (rows, columns) = offsets[dim : dim + 2], out.shape[dim : dim + 2]
        skipped_per_row = out.nbytes // (rows * columns) * (self.width - columns)
        if rows == 1:
            first = row * self.width + column
            self.base.read_(out.select(dim, 0), _spliced(offsets, dim, 2, first))
        elif out.nbytes + rows * skipped_per_row > _STAGING_BYTES:
            self._read_halves_(out, offsets, next(d for d, n in enumerate(out.shape) if n > 1))
        elif skipped_per_row >= _WORTH_A_READ_BYTES:
            self._read_halves_(out, offsets, dim)
        else:  # `out` is no view of one window of `base`, so whole rows go through a buffer
            sizes = _spliced(out.shape, dim, 2, rows * self.width)
            staged = torch.empty(sizes, dtype=out.dtype, device="cpu")
            self.base.read_(staged, _spliced(offsets, dim, 2, row * self.width))
            copy_(out, staged.unflatten(dim, (rows, self.width)).narrow(dim + 1, column, columns))

    def _read_halves_(self, out: Tensor, offsets: Index, dim: int) -> None:
        first, second = out.tensor_split(2, dim)
        self.read_(first, offsets)
        self.read_(second, _spliced(offsets, dim, 1, offsets[dim] + first.shape[dim]))


def reshaped(base: Lazy, shape: Sequence[int]) -> Lazy:
    """`base.reshape(shape)`."""
    if base.shape == tuple(shape):
        return base
    result = _resqueezed(base, [size for size in base.shape if size != 1])
    for dim, size in enumerate(size for size in shape if size != 1 and 0 not in shape):
        while result.shape[dim] % size:
            result = _Flattened(result, dim)
        if result.shape[dim] != size:
            result = _Unflattened(result, dim, result.shape[dim] // size)
    return _resqueezed(result, shape)


def _resqueezed(base: Lazy, shape: Sequence[int]) -> Lazy:
    return base if base.shape == tuple(shape) else _Resqueezed(base, tuple(shape))


def _spliced(values: Sequence[int], at: int, count: int, *new: int) -> Index:
    return (*values[:at], *new, *values[at + count :])
