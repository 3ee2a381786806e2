"""Where a tensor's elements lie in files, and the requests that fetch a window of them."""

import abc
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardinit.layout import chunks_of_shape
from shardinit.storage.files import File

Index = tuple[int, ...]
Position = tuple[str, int]  # a file's name, and a byte in it

BUFFER_BYTES = 2**20
_MAX_RUNS = 64  # one thread reads them in turn


class InFiles(abc.ABC):
    """The elements of a tensor, as they are, somewhere in files."""

    @property
    @abc.abstractmethod
    def position(self) -> Position:
        """About where it starts."""

    @abc.abstractmethod
    def windows(self, out: Tensor, offsets: Index) -> list["WindowRead"]:
        """The reads that fill `out` with the window at `offsets`."""


class InOneFile(InFiles):
    def windows(self, out: Tensor, offsets: Index) -> list["WindowRead"]:
        return [WindowRead(self, out, offsets)]

    @property
    def is_located(self) -> bool:
        return True

    @abc.abstractmethod
    def located(self) -> "Stored":
        """Exactly where it is. Unless `is_located`, that takes a read, on any thread."""


class WindowRead(NamedTuple):
    source: InOneFile
    out: Tensor
    offsets: Index


class Request(NamedTuple):
    """Runs of bytes of a file, to be laid end to end in memory."""

    file: File
    starts: Sequence[int]
    length: int
    out: Tensor
    # Where in `out` they go as they are; or else their dtype and strides in a buffer.
    address: int | None
    layout: tuple[torch.dtype, Index] | None = None

    @property
    def nbytes(self) -> int:
        return len(self.starts) * self.length

    def fetch_into(self, memory: memoryview) -> None:
        for number, start in enumerate(self.starts):
            at = number * self.length
            self.file.read_into(memory[at : at + self.length], start)


@dataclass(frozen=True, eq=False, slots=True)
class Stored(InOneFile):
    file: File
    start: int  # bytes
    strides: Index  # elements
    dtype: torch.dtype

    @property
    def position(self) -> Position:
        return self.file.name, self.start

    def located(self) -> "Stored":
        return self

    def requests(self, out: Tensor, offsets: Index) -> Iterator[Request]:
        """Cover the window in the order of the file. It runs no op if `out` is laid out alike."""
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
                yield Request(self.file, (start + at,), length, out, address + at)
            return
        # An answer from a server is in memory twice.
        limit = min(BUFFER_BYTES, self.file.max_read // 2) // itemsize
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
            if takes_bytes and part.is_contiguous() and _is_packed(chunk.shape, in_buffer):
                yield Request(self.file, starts, length, part, part.data_ptr())
            else:
                yield Request(self.file, starts, length, part, None, (self.dtype, in_buffer))


class _Block(NamedTuple):
    shape: list[int]
    outer: int  # each index into this many leading dims is a run of its own


def _block(shape: Sequence[int], strides: Sequence[int], limit: int, max_gap: int) -> _Block:
    """The largest part of a window that fits `limit` elements. Small gaps are read and dropped."""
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
    """How many elements lie from a tensor's first to its last."""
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
