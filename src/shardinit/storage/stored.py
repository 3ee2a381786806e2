"""Where a tensor's elements lie in files, and the requests that fetch a window of them."""

import abc
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.kernels import memory_sum
from shardinit.layout import Chunk, chunks_of_shape
from shardinit.sources import Tally
from shardinit.storage.files import File

Index = tuple[int, ...]
Position = tuple[str, int]  # a file's name, and a byte in it

SMALL_BUFFER_BYTES = 2**20
LARGE_BUFFER_BYTES = 8 * 2**20  # for remote stores, where each request has a price
LARGE_STREAMS = 8  # such requests in flight
_MAX_CORNER_DIMS = 6  # a box has 2**dims corners
_MAX_RUNS = 64  # one thread reads them in turn


class InFiles(abc.ABC):
    """The location of a tensor whose elements lie, uncompressed, in one file or several."""

    @property
    @abc.abstractmethod
    def position(self) -> Position:
        """Roughly where the tensor starts. Reads are sorted by this."""

    @abc.abstractmethod
    def windows(self, out: Tensor, offsets: Index) -> list["WindowRead"]:
        """Return the reads, each from one file, that fill `out` with the window at `offsets`."""


class InOneFile(InFiles):
    """A location in one file, whose first byte may be known only after a header is read."""

    def windows(self, out: Tensor, offsets: Index) -> list["WindowRead"]:
        return [WindowRead(self, out, offsets)]

    @property
    def is_located(self) -> bool:
        return True

    @abc.abstractmethod
    def located(self) -> "Stored":
        """Return the exact location. Unless `is_located`, this reads a header, on any thread."""


class WindowRead(NamedTuple):
    """Asks for the window at `offsets` of the tensor at `location`."""

    location: InOneFile
    out: Tensor
    offsets: Index


class Request(NamedTuple):
    """Runs of bytes of a file, to be laid end to end in memory.

    Attributes:
        starts: The first byte of each run.
        length: The bytes in each run.
        out: The tensor that gets the values.
        address: Where in `out` the bytes go, or None if they need a buffer.
        layout: The dtype and the strides of the values in that buffer.
        on_fetched: Gets the memory once it is filled, on the same thread.
    """

    file: File
    starts: Sequence[int]
    length: int
    out: Tensor
    address: int | None
    layout: tuple[torch.dtype, Index] | None = None
    on_fetched: Callable[[memoryview], None] | None = None

    @property
    def nbytes(self) -> int:
        return len(self.starts) * self.length

    def fetch_into(self, memory: memoryview) -> None:
        for number, start in enumerate(self.starts):
            at = number * self.length
            self.file.read_into(memory[at : at + self.length], start)
        if self.on_fetched:
            self.on_fetched(memory)


@dataclass(frozen=True, eq=False, slots=True)
class Stored(InOneFile):
    """The exact location of a strided tensor in one file."""

    file: File
    start: int  # bytes
    strides: Index  # elements
    dtype: torch.dtype

    @property
    def position(self) -> Position:
        return self.file.name, self.start

    def located(self) -> "Stored":
        return self

    def requests(
        self, out: Tensor, offsets: Index, tally: Tally | None = None
    ) -> Iterator[Request]:
        """Yield the requests for the window at `offsets`, in the order of the file.

        With `tally`, which is for a tensor in row-major order, each adds its hashes to that.
        """
        itemsize = self.dtype.itemsize
        start = self.start + itemsize * sum(map(operator.mul, offsets, self.strides))
        dims = sorted(range(out.ndim), key=self.strides.__getitem__, reverse=True)
        shape, strides = [out.shape[d] for d in dims], [self.strides[d] for d in dims]
        out_strides = [out.stride(d) for d in dims]
        takes_bytes = out.is_cpu and out.dtype == self.dtype and not (out.is_conj() or out.is_neg())
        if takes_bytes and _is_packed(shape, strides) and _is_packed(shape, out_strides):
            address, total = out.data_ptr(), out.nbytes
            for at in range(0, total, self.file.max_read):
                length = min(self.file.max_read, total - at)
                add = self._adder(tally, start + at, [length // itemsize], [1], [1])
                yield Request(self.file, (start + at,), length, out, address + at, None, add)
            return
        limit = min(self.file.max_buffered, self.file.max_read) // itemsize
        block = _block(shape, strides, limit, self.file.page // itemsize)
        ordered = out.permute(dims)
        for chunk in chunks_of_shape(shape, block.shape):
            starts = [start + itemsize * chunk.start(strides)]
            for size, stride in zip(chunk.shape[: block.outer], strides, strict=False):
                starts = [first + n * stride * itemsize for first in starts for n in range(size)]
            length = itemsize * span(chunk.shape[block.outer :], strides[block.outer :])
            part = ordered[chunk.slices]
            packed = _packed(chunk.shape[: block.outer], length // itemsize)
            in_buffer = (*packed, *strides[block.outer :])
            add = self._adder(tally, starts[0], chunk.shape, in_buffer, strides)
            if takes_bytes and part.is_contiguous() and _is_packed(chunk.shape, in_buffer):
                yield Request(self.file, starts, length, part, part.data_ptr(), None, add)
            else:
                yield Request(self.file, starts, length, part, None, (self.dtype, in_buffer), add)

    def _adder(
        self,
        tally: Tally | None,
        first_byte: int,
        shape: Sequence[int],
        in_memory: Sequence[int],
        in_file: Sequence[int],
    ) -> Callable[[memoryview], None] | None:
        """Return what hashes a block once it is fetched. It has strides in both places."""
        if tally is None:
            return None
        itemsize = self.dtype.itemsize
        block = itemsize, shape, in_memory, (first_byte - self.start) // itemsize, in_file
        return lambda memory: tally.add_sum(memory_sum(memory, *block))


class _Block(NamedTuple):
    shape: list[int]
    outer: int  # each index into this many leading dims is a run of its own


def _block(shape: Sequence[int], strides: Sequence[int], limit: int, max_gap: int) -> _Block:
    """Return the largest block of a window that one request of `limit` elements can fetch.

    Gaps of up to `max_gap` elements are read and dropped. A longer one starts a new run.
    """
    largest, outer, used, runs = list(shape), 0, 1, 1
    for dim in reversed(range(len(shape))):
        if not outer and shape[dim] > 1 and strides[dim] - used > max_gap:
            outer = dim + 1
        if step := used if outer else strides[dim]:
            largest[dim] = min(shape[dim], 1 + (limit - used) // step)
        if outer:
            largest[dim] = min(largest[dim], _MAX_RUNS // runs)
            runs *= largest[dim]
        used += (largest[dim] - 1) * step
    return _Block(largest, outer)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return how many elements lie from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _packed(shape: Sequence[int], innermost: int) -> list[int]:
    return [innermost * math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _is_packed(shape: Sequence[int], strides: Sequence[int]) -> bool:
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


@dataclass(frozen=True, eq=False)
class Parts(InFiles):
    """A tensor that several ranks saved, each its own part."""

    key: str
    folder: str
    locations: Mapping[Chunk, InOneFile]

    @property
    def position(self) -> Position:
        return next((each.position for each in self.locations.values()), (self.folder, 0))

    def windows(self, out: Tensor, offsets: Index) -> list[WindowRead]:
        window = Chunk(tuple(offsets), tuple(out.shape))
        commons = {
            part: part.overlap(window) for part in self.locations if _intersect(part, window)
        }
        if not _covers_once(list(commons.values()), window):
            raise CheckpointError(
                f"{self.folder} holds only a part of {self.key!r}, or parts from two saves. "
                "Put the files of every rank of one save in it, and no others."
            )
        return [
            WindowRead(
                self.locations[part], out[both.within(window).slices], both.within(part).offsets
            )
            for part, both in commons.items()
        ]


def _intersect(part: Chunk, window: Chunk) -> bool:
    for start, size, other, other_size in zip(*part, *window, strict=True):
        if not size or start >= other + other_size or other >= start + size:
            return False
    return True


def _covers_once(parts: Sequence[Chunk], window: Chunk) -> bool:
    """Return whether `parts` tile `window`, with no gap and no overlap.

    Boxes add up to another box exactly if their corners do, counted with alternating signs.
    """
    cut = [d for d, size in enumerate(window.shape) if any(p.shape[d] != size for p in parts)]
    if len(cut) > _MAX_CORNER_DIMS:
        volume = sum(math.prod(part.shape) for part in parts)
        pairs = itertools.combinations(parts, 2)
        return volume == math.prod(window.shape) and not any(itertools.starmap(_intersect, pairs))
    corners: Counter[Index] = Counter()
    for box, sign in [(window, -1), *((part, 1) for part in parts)]:
        for is_far in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(
                box.offsets[d] + far * box.shape[d] for d, far in zip(cut, is_far, strict=True)
            )
            corners[corner] += sign * (-1) ** sum(is_far)
    return not any(corners.values())
