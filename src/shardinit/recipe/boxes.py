"""Index arithmetic on strided boxes, exact and without touching a single element.

Everything a constructor can do with views is an affine map from a box to storage. `translate`
follows one such map backwards and another forwards, and cuts the box where that is not affine.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch


class Place(NamedTuple):
    """Element `(i0, i1, ...)` of `shape` lies at `offset + sum(i * stride)`."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Place":
        return Place(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    @staticmethod
    def contiguous(shape: Sequence[int]) -> "Place":
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return Place(0, tuple(shape), strides)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def last(self) -> int:
        return self.offset + sum(s * (n - 1) for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def is_nested(self) -> bool:
        """Whether each stride steps over all smaller ones, so that no two elements coincide."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return False
            reach += stride * (size - 1)
        return True

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a span of storage, in any order."""
        return self.is_nested and self.last - self.offset + 1 == self.numel

    def narrow(self, dim: int, start: int, stop: int) -> "Place":
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        return Place(self.offset + start * self.strides[dim], shape, self.strides)

    def window(self, offsets: Sequence[int], shape: Sequence[int]) -> "Place":
        start = sum(i * stride for i, stride in zip(offsets, self.strides, strict=True))
        return Place(self.offset + start, tuple(shape), self.strides)

    def unflatten(self, dim: int, inner: int) -> "Place":
        shape = (*self.shape[:dim], self.shape[dim] // inner, inner, *self.shape[dim + 1 :])
        strides = (*self.strides[:dim], self.strides[dim] * inner, *self.strides[dim:])
        return Place(self.offset, shape, strides)

    def expand(self, shape: tuple[int, ...]) -> "Place":
        kept = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return Place(self.offset, shape, (0,) * (len(shape) - len(self.shape)) + tuple(kept))

    def within(self, tensor: torch.Tensor) -> torch.Tensor:
        """These elements of `tensor`'s storage."""
        return tensor.as_strided(self.shape, self.strides, self.offset)


class Box(NamedTuple):
    """A request: put the elements at `index` into the output at `out`. The shapes are equal."""

    out: Place
    index: Place  # type: ignore[assignment]

    @staticmethod
    def of(index: Place) -> "Box":
        """The request for `index` as a contiguous tensor."""
        return Box(Place.contiguous(index.shape), index)


class _Dim(NamedTuple):
    stride: int
    size: int
    target_stride: int


def split(box: Box, region: Place) -> tuple[list[Box], list[Box]]:
    """The parts of `box` inside the nested place `region`, and those outside it."""
    if box.index == region:
        return [box], []
    first, last, end = box.index.offset, box.index.last, region.last
    if first > end or last < region.offset:
        return [], [box]
    if region.offset <= first and last <= end and end - region.offset + 1 == region.numel:
        return [box], []  # the region has no gaps
    return _follow(box, region, region)


def translate(box: Box, region: Place, target: Place) -> list[Box]:
    """Readdress `box`, which lies inside `region`, to the same elements of `target`."""
    if region == target:
        return [box]
    if box.index == region:
        return [Box(box.out, target)]
    return _follow(box, region, target)[0]


def tiles(box: Box, limit: int) -> Iterator[Box]:
    """Cut `box` into parts of at most `limit` elements."""
    numel, shape = box.index.numel, box.index.shape
    if numel <= limit:
        yield box
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    rows = max(1, limit // (numel // shape[dim]))
    for start in range(0, shape[dim], rows):
        stop = min(start + rows, shape[dim])
        yield from tiles(Box(*(place.narrow(dim, start, stop) for place in box)), limit)


def _follow(box: Box, region: Place, target: Place) -> tuple[list[Box], list[Box]]:
    """Peel `region`'s coordinates off the index, largest stride first, and sum them in `target`."""
    dims = _merged_dims(region, target)
    out, index = box
    rest = index._replace(offset=index.offset - region.offset)
    total = Place(target.offset, index.shape, (0,) * len(index.shape))
    inside, outside = [], []
    work: list[tuple[int, Sequence[Place]]] = [(0, (out, index, rest, total))]
    while work:
        level, places = work.pop()
        out, index, rest, total = places
        if level == len(dims):
            inside.append(Box(out, total))
            continue
        stride, size, target_stride = dims[level]
        digit = Place(rest.offset // stride, rest.shape, tuple(s // stride for s in rest.strides))
        rest = Place(rest.offset % stride, rest.shape, tuple(s % stride for s in rest.strides))
        if rest.last >= stride:
            work += [(level, part) for part in _cut_at_carry(places, rest, stride)]
        elif digit.last < 0 or digit.offset >= size:
            outside.append(Box(out, index))
        elif digit.offset < 0 or digit.last >= size:
            work += [(level, part) for part in _cut_at_bounds(places, digit, size)]
        else:
            pairs = zip(total.strides, digit.strides, strict=True)
            strides = tuple(s + d * target_stride for s, d in pairs)
            total = Place(total.offset + digit.offset * target_stride, total.shape, strides)
            work.append((level + 1, (out, index, rest, total)))
    return inside, outside


def _merged_dims(region: Place, target: Place) -> list[_Dim]:
    """The dims by falling stride, joined where both places allow it, and ending in stride 1."""
    dims: list[_Dim] = []
    for dim in sorted(map(_Dim, region.strides, region.shape, target.strides), reverse=True):
        if dim.size == 1:
            continue
        if dims and dims[-1][::2] == (dim.stride * dim.size, dim.target_stride * dim.size):
            dim = dim._replace(size=dims.pop().size * dim.size)
        dims.append(dim)
    return dims if dims and dims[-1].stride == 1 else [*dims, _Dim(1, 1, 0)]


def _steepest(place: Place) -> tuple[int, int, int, int]:
    """The dim with the largest stride: its number, size and stride, and the others' reach."""
    stride, dim = max((s, d) for d, s in enumerate(place.strides) if place.shape[d] > 1)
    size = place.shape[dim]
    return dim, size, stride, place.last - place.offset - stride * (size - 1)


def _cut(places: Sequence[Place], dim: int, edges: Sequence[int]) -> list[list[Place]]:
    return [[p.narrow(dim, a, b) for p in places] for a, b in pairwise(edges) if a < b]


def _cut_at_carry(places: Sequence[Place], rest: Place, modulus: int) -> list[list[Place]]:
    dim, size, stride, reach = _steepest(rest)
    period = modulus // math.gcd(stride, modulus)
    if size >= 2 * period:
        periods, *tail = _cut(places, dim, (0, size - size % period, size))
        return [[place.unflatten(dim, period) for place in periods], *tail]
    before_carry = (modulus - 1 - rest.offset - reach) // stride + 1
    return _cut(places, dim, (0, max(1, before_carry), size))


def _cut_at_bounds(places: Sequence[Place], digit: Place, stop: int) -> list[list[Place]]:
    dim, size, stride, reach = _steepest(digit)
    crossings = {-((digit.offset + r - bound) // stride) for bound in (0, stop) for r in (0, reach)}
    edges = sorted(edge for edge in crossings if 0 < edge < size) or [size // 2]
    return _cut(places, dim, (0, *edges, size))
