"""Pass over the writes that miss a region, many at a time, so that loops over rows stay linear.

Each write notes the bounds of a run of writes that ends with it. Runs have 1, 3, 7, 15, ... writes,
as in a skew-binary list, so a search makes a logarithmic number of jumps.
"""

from typing import NamedTuple

from shardinit.layout import StridedRegion


class Bounds(NamedTuple):
    """A span of a storage. With a `pitch`, only some columns of the rows of that length."""

    first: int
    last: int
    pitch: int = 0
    left: int = 0
    right: int = 0

    @staticmethod
    def of(region: StridedRegion) -> "Bounds":
        strides = (s for n, s in zip(region.shape, region.strides, strict=True) if n > 1)
        pitch = max(strides, default=1)
        if pitch > 1 and (columns := _columns(region, pitch)):
            return Bounds(region.offset, region.last, pitch, *columns)
        return Bounds(region.offset, region.last)

    def union(self, other: "Bounds") -> "Bounds":
        span = min(self.first, other.first), max(self.last, other.last)
        if self.pitch != other.pitch:
            return Bounds(*span)
        return Bounds(*span, self.pitch, min(self.left, other.left), max(self.right, other.right))

    def misses(self, other: "Bounds") -> bool:
        if self.last < other.first or other.last < self.first:
            return True
        return self.pitch == other.pitch and (self.right < other.left or other.right < self.left)


def _columns(region: StridedRegion, pitch: int) -> tuple[int, int] | None:
    """Return the first and last column, unless the region runs over the end of a row."""
    left = region.offset % pitch
    pairs = zip(region.shape, region.strides, strict=True)
    right = left + sum((size - 1) * (stride % pitch) for size, stride in pairs)
    return (left, right) if right < pitch else None
