"""Cut a tensor into chunks, so that work on it needs bounded scratch."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardinit.stream import contiguous_strides


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(
            [slice(at, at + size) for at, size in zip(self.offsets, self.shape, strict=True)]
        )

    def start(self, strides: Sequence[int]) -> int:
        """Return the storage offset of the chunk's first element, from the tensor's."""
        return sum(map(operator.mul, self.offsets, strides))

    def shifted(self, offsets: Sequence[int]) -> "Chunk":
        return Chunk(tuple(map(operator.add, self.offsets, offsets)), self.shape)

    def overlap(self, other: "Chunk") -> "Chunk":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = map(min, map(operator.add, *self), map(operator.add, *other))
        return Chunk(starts, tuple(map(operator.sub, stops, starts)))

    def within(self, outer: "Chunk") -> "Chunk":
        """Return this chunk, counted from the first element of `outer`."""
        return Chunk(tuple(map(operator.sub, self.offsets, outer.offsets)), self.shape)


def chunks(shape: Sequence[int], max_numel: int) -> Iterator[Chunk]:
    """Cover `shape` in row-major order, with chunks of at most `max_numel` elements."""
    if 0 < math.prod(shape) <= max_numel:
        return iter([Chunk((0,) * len(shape), tuple(shape))])
    strides = contiguous_strides(shape)
    return chunks_of_shape(shape, [max(1, max_numel // stride) for stride in strides])


def chunks_of_shape(shape: Sequence[int], largest: Sequence[int]) -> Iterator[Chunk]:
    """Cover `shape` in row-major order. Only the last chunk along a dim is below `largest`."""
    for offsets in itertools.product(*map(range, itertools.repeat(0), shape, largest)):
        yield Chunk(offsets, tuple(map(min, largest, map(operator.sub, shape, offsets))))
