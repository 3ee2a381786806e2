"""Index arithmetic on strided regions, exact and without touching a single element.

Every view is an affine map from indices to storage. `translate` follows one such map backwards and
another forwards, and cuts the request into parts wherever the result is not affine.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import mul
from typing import NamedTuple

import torch

from shardinit.layout.chunking import chunks
from shardinit.stream import contiguous_strides


class StridedRegion(NamedTuple):
    """Element `(i0, i1, ...)` of `shape` lies at `offset + sum(i * stride)`."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "StridedRegion":
        fields = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return tuple.__new__(StridedRegion, fields)  # skips the constructor, which is Python

    @staticmethod
    def contiguous(shape: Sequence[int]) -> "StridedRegion":
        return _contiguous(tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def last(self) -> int:
        """The storage offset of the last element."""
        return self.offset + sum(map(mul, self.shape, self.strides)) - sum(self.strides)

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

    def narrow(self, dim: int, start: int, stop: int) -> "StridedRegion":
        shape = (*self.shape[:dim], stop - start, *self.shape[dim + 1 :])
        return StridedRegion(self.offset + start * self.strides[dim], shape, self.strides)

    def offset_of(self, index: Sequence[int]) -> int:
        return sum(map(mul, index, self.strides), self.offset)

    def window(self, offsets: Sequence[int], shape: Sequence[int]) -> "StridedRegion":
        return StridedRegion(self.offset_of(offsets), tuple(shape), self.strides)

    def unflatten(self, dim: int, inner: int) -> "StridedRegion":
        shape = (*self.shape[:dim], self.shape[dim] // inner, inner, *self.shape[dim + 1 :])
        strides = (*self.strides[:dim], self.strides[dim] * inner, *self.strides[dim:])
        return StridedRegion(self.offset, shape, strides)

    def expand(self, shape: tuple[int, ...]) -> "StridedRegion":
        kept = (0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True))
        return StridedRegion(
            self.offset, shape, (0,) * (len(shape) - len(self.shape)) + tuple(kept)
        )

    def view_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """These elements of `tensor`'s storage."""
        return tensor.as_strided(self.shape, self.strides, self.offset)


@functools.lru_cache(maxsize=4096)  # a model has many tensors, and few shapes
def _contiguous(shape: tuple[int, ...]) -> StridedRegion:
    return StridedRegion(0, shape, contiguous_strides(shape))


class CopyRequest(NamedTuple):
    """Asks for the elements at `source` to be put into an output at `out`, of the same shape."""

    out: StridedRegion
    source: StridedRegion

    @staticmethod
    def of(source: StridedRegion) -> "CopyRequest":
        """The request for `source` as a contiguous tensor."""
        return CopyRequest(StridedRegion.contiguous(source.shape), source)

    def chunks(self, max_numel: int) -> Iterator["CopyRequest"]:
        for chunk in chunks(self.source.shape, max_numel):
            yield CopyRequest(self.out.window(*chunk), self.source.window(*chunk))


class _Dim(NamedTuple):
    stride: int
    size: int
    target_stride: int


def split(
    request: CopyRequest, region: StridedRegion
) -> tuple[list[CopyRequest], list[CopyRequest]]:
    """The parts of `request` inside `region`, which is nested, and those outside it."""
    if request.source == region:
        return [request], []
    first, last, end = request.source.offset, request.source.last, region.last
    if first > end or last < region.offset:
        return [], [request]
    if region.offset <= first and last <= end and end - region.offset + 1 == region.numel:
        return [request], []  # the region has no gaps
    return _follow(request, region, region)


def translate(
    request: CopyRequest, region: StridedRegion, target: StridedRegion
) -> list[CopyRequest]:
    """Readdress `request`, which lies inside `region`, to the same elements of `target`."""
    if region == target:
        return [request]
    if request.source == region:
        return [CopyRequest(request.out, target)]
    return _follow(request, region, target)[0]


def _follow(
    request: CopyRequest, region: StridedRegion, target: StridedRegion
) -> tuple[list[CopyRequest], list[CopyRequest]]:
    """Peel `region`'s coordinates off the source, largest stride first, and sum in `target`."""
    dims = _merged_dims(region, target)
    out, source = request
    rest = source._replace(offset=source.offset - region.offset)
    total = StridedRegion(target.offset, source.shape, (0,) * len(source.shape))
    inside, outside = [], []
    work: list[tuple[int, Sequence[StridedRegion]]] = [(0, (out, source, rest, total))]
    while work:
        level, regions = work.pop()
        out, source, rest, total = regions
        if level == len(dims):
            inside.append(CopyRequest(out, total))
            continue
        stride, size, target_stride = dims[level]
        digit = StridedRegion(
            rest.offset // stride, rest.shape, tuple(s // stride for s in rest.strides)
        )
        rest = StridedRegion(
            rest.offset % stride, rest.shape, tuple(s % stride for s in rest.strides)
        )
        if rest.last >= stride:
            work += [(level, part) for part in _cut_at_carry(regions, rest, stride)]
        elif digit.last < 0 or digit.offset >= size:
            outside.append(CopyRequest(out, source))
        elif digit.offset < 0 or digit.last >= size:
            work += [(level, part) for part in _cut_at_bounds(regions, digit, size)]
        else:
            pairs = zip(total.strides, digit.strides, strict=True)
            strides = tuple(s + d * target_stride for s, d in pairs)
            total = StridedRegion(total.offset + digit.offset * target_stride, total.shape, strides)
            work.append((level + 1, (out, source, rest, total)))
    return inside, outside


def _merged_dims(region: StridedRegion, target: StridedRegion) -> list[_Dim]:
    """The dims by falling stride, joined where both regions allow it, and ending in stride 1."""
    dims: list[_Dim] = []
    for dim in sorted(map(_Dim, region.strides, region.shape, target.strides), reverse=True):
        if dim.size == 1:
            continue
        if dims and dims[-1][::2] == (dim.stride * dim.size, dim.target_stride * dim.size):
            dim = dim._replace(size=dims.pop().size * dim.size)
        dims.append(dim)
    return dims if dims and dims[-1].stride == 1 else [*dims, _Dim(1, 1, 0)]


def _steepest(region: StridedRegion) -> tuple[int, int, int, int]:
    """The dim with the largest stride: its number, size and stride, and the others' reach."""
    stride, dim = max((s, d) for d, s in enumerate(region.strides) if region.shape[d] > 1)
    size = region.shape[dim]
    return dim, size, stride, region.last - region.offset - stride * (size - 1)


def _cut(
    regions: Sequence[StridedRegion], dim: int, edges: Sequence[int]
) -> list[list[StridedRegion]]:
    return [[p.narrow(dim, a, b) for p in regions] for a, b in pairwise(edges) if a < b]


def _cut_at_carry(
    regions: Sequence[StridedRegion], rest: StridedRegion, modulus: int
) -> list[list[StridedRegion]]:
    dim, size, stride, reach = _steepest(rest)
    period = modulus // math.gcd(stride, modulus)
    if size >= 2 * period:
        periods, *tail = _cut(regions, dim, (0, size - size % period, size))
        return [[region.unflatten(dim, period) for region in periods], *tail]
    before_carry = (modulus - 1 - rest.offset - reach) // stride + 1
    return _cut(regions, dim, (0, max(1, before_carry), size))


def _cut_at_bounds(
    regions: Sequence[StridedRegion], digit: StridedRegion, stop: int
) -> list[list[StridedRegion]]:
    dim, size, stride, reach = _steepest(digit)
    crossings = {-((digit.offset + r - bound) // stride) for bound in (0, stop) for r in (0, reach)}
    edges = sorted(edge for edge in crossings if 0 < edge < size) or [size // 2]
    return _cut(regions, dim, (0, *edges, size))
