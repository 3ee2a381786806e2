"""Read a window of a stored tensor as float32 numbers. One stored element may hold several."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shardinit.dtypes import bits_dtype, to_device
from shardinit.layout import Chunk
from shardinit.sources import LazyTensor, TensorWindow

ByteTable = Callable[[], Tensor]
"""Returns float32 of shape [256, n]: the numbers in each byte, from its lowest bits up."""

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _table(values: Tensor) -> Tensor:
    """Return the table for fields of bits whose values are `values`."""
    bits, every = (len(values) - 1).bit_length(), torch.arange(256, device="cpu")
    fields = [values[(every >> shift) % len(values)] for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=1).float()


@functools.cache
def fp4_pairs() -> Tensor:
    return _table(torch.tensor([*_E2M1, *(-value for value in _E2M1)], device="cpu"))


@functools.cache
def fp4_pairs_with_one_zero() -> Tensor:
    """ModelOpt reads the code of minus zero as zero."""
    return fp4_pairs() + 0.0


@functools.cache
def offset_integers(bits: int) -> Tensor:
    """Signed integers, stored with half their range added."""
    return _table(torch.arange(2**bits, device="cpu") - 2 ** (bits - 1))


@functools.cache
def _float8(dtype: torch.dtype) -> Tensor:
    """A look-up is several times as fast as torch's cast on a CPU."""
    return _table(torch.arange(256, device="cpu").to(torch.uint8).view(dtype).float())


def is_float8(tensor: LazyTensor) -> bool:
    return "float8" in str(tensor.dtype)


@dataclass(frozen=True, slots=True)
class Numbers:
    """A stored tensor, seen with as many dims as the weight that it belongs to.

    Attributes:
        stored: The tensor in the checkpoint.
        grid: Its shape, with dims of size 1 added or removed. A last dim that is left out belongs
            to the one before it.
        table: Gives the numbers in each byte. Without one, the elements are cast.
        per_index: How many numbers each index along `dim` holds.
        dim: The dim along which numbers are packed, -1 or -2.
    """

    stored: LazyTensor
    grid: tuple[int, ...]
    table: ByteTable | None = None
    per_index: int = 1
    dim: int = -1

    @staticmethod
    def of(stored: LazyTensor, grid: tuple[int, ...] | None = None) -> "Numbers":
        """Return one number for each element. A uint8 is the exponent of a power of two."""
        dtype = torch.float8_e8m0fnu if stored.dtype == torch.uint8 else stored.dtype
        table = functools.partial(_float8, dtype) if "float8" in str(dtype) else None
        return Numbers(stored, stored.shape if grid is None else grid, table)

    def stored_window(self, window: Chunk) -> TensorWindow:
        """Return the stored elements that hold the numbers of `window`."""
        spans = zip(*self._cover(window), self.grid, strict=True)
        cut = ((start, size) for start, size, whole in spans if whole != 1)
        places = [(0, 1) if size == 1 else next(cut, (0, size)) for size in self.stored.shape]
        starts, sizes = tuple(start for start, _ in places), tuple(size for _, size in places)
        return TensorWindow(self.stored, Chunk(starts, sizes))

    def values(self, elements: Tensor, window: Chunk) -> Tensor:
        """Return the numbers of `window`, from the `elements` of its `stored_window`."""
        raw = elements.view(*self._cover(window).shape[:-1], -1)
        if self.table is None:
            return raw.float()
        octets = raw.view(bits_dtype(raw.itemsize)).transpose(self.dim, -1).flatten()
        table = to_device(self.table(), raw.device)
        rows = table.view(bits_dtype(table[0].nbytes)).view(-1)  # one index moves a whole row
        found = rows.index_select(0, octets.contiguous().view(torch.uint8).int())
        numbers = found.view(torch.float32).view(*raw.transpose(self.dim, -1).shape[:-1], -1)
        skipped = window.offsets[self.dim] % self.per_index
        return numbers.narrow(-1, skipped, window.shape[self.dim]).transpose(self.dim, -1)

    def _cover(self, window: Chunk) -> Chunk:
        block = [1] * len(self.grid)
        block[self.dim] = self.per_index
        return blocks_under(window, tuple(block))


def blocks_under(window: Chunk, block: tuple[int, ...]) -> Chunk:
    """Return the blocks of shape `block` that `window` touches, as a window of their grid."""
    starts = tuple(at // step for at, step in zip(window.offsets, block, strict=True))
    spans = zip(*window, block, starts, strict=True)
    return Chunk(starts, tuple(-(-(at + size) // step) - first for at, size, step, first in spans))
