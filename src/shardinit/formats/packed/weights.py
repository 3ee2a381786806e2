"""A packed weight as a lazy tensor. Its windows are decoded in tiles, on the reader's device."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardinit.formats.packed.numbers import Numbers, blocks_under
from shardinit.layout import Chunk, chunks
from shardinit.sources import LazyTensor, Progress, Read, Reader, Source, TensorWindow

_TILE_NUMEL = 2**19  # decoded at once, so that the float32 values stay in the processor's cache
_BATCH_BYTES = 8 * 2**20  # of codes and scales that are read at once
_BATCH_TILES = 1024


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A weight whose elements are `(code - zero point) * scale`, computed in float32.

    Attributes:
        shape: That of the codes, once they are unpacked.
        codes: One number for each element.
        scales: One number for each block.
        block: The shape of a block. The last one along a dim may be short.
        dtype: What the format's own library rounds the product to.
        zero_points: One number for each block.
        factor: A number for the tensor, or for each expert, that the scales are multiplied by.
        divisor: The same, but the scales are divided by it.
        groups: The block of each column, where columns were reordered. -1 means that they were not.
        is_transposed: Whether the model has the last two dims the other way round.
        also_from: Stored tensors that describe the weight, and are not needed to decode it.
    """

    shape: tuple[int, ...]
    codes: Numbers
    scales: Numbers
    block: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    zero_points: Numbers | None = None
    factor: Numbers | None = None
    divisor: Numbers | None = None
    groups: Numbers | None = None
    is_transposed: bool = False
    also_from: tuple[LazyTensor, ...] = ()

    @property
    def stored(self) -> tuple[LazyTensor, ...]:
        """The tensors that the checkpoint has for it."""
        parts = self.codes, self.scales, self.zero_points, self.factor, self.divisor, self.groups
        return *(part.stored for part in parts if part), *self.also_from

    def lazy(self, key: str) -> LazyTensor:
        shape = _swapped(self.shape) if self.is_transposed else self.shape
        made_from = tuple(each for part in self.stored for each in part.made_from or [part])
        return LazyTensor(key, shape, self.dtype, _Decoder(), self, made_from=made_from)

    def needed_for(self, window: Chunk) -> dict[str, tuple[Numbers, Chunk]]:
        """Return each part that `window` is computed from, and the window of that part."""
        blocks = blocks_under(window, self.block)
        if self.groups:  # any column may be in any block
            blocks = Chunk((*blocks.offsets[:-1], 0), (*blocks.shape[:-1], self.scales.grid[-1]))
        needed = {"codes": (self.codes, window), "scales": (self.scales, blocks)}
        if self.zero_points:
            needed["zero_points"] = self.zero_points, blocks
        for name in ("factor", "divisor", "groups"):
            if part := getattr(self, name):  # it is broadcast along its dims of size 1
                block = (n if m == 1 else 1 for n, m in zip(self.shape, part.grid, strict=True))
                needed[name] = part, blocks_under(window, tuple(block))
        return needed

    def decoded(self, window: Chunk, parts: dict[str, Tensor]) -> Tensor:
        """Return the float32 values of `window`, from the numbers that `needed_for` lists."""
        values, scales, groups = parts["codes"], parts["scales"], parts.get("groups")
        if self.factor:
            scales = scales * parts["factor"]
        if self.divisor:
            scales = scales / parts["divisor"]
        if self.zero_points:
            elements, zero_points = self._matched(values, parts["zero_points"], window, groups)
            elements.sub_(zero_points)
        elements, scales = self._matched(values, scales, window, groups)
        elements.mul_(scales)
        return values

    def _matched(
        self, values: Tensor, by_block: Tensor, window: Chunk, groups: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return a view of `values`, and the numbers of their blocks in a shape that broadcasts."""
        last = values.ndim - 1
        for dim, (start, size, step) in enumerate(zip(*window, self.block, strict=True)):
            is_reordered = dim == last and groups is not None
            if by_block.shape[dim] == 1 or (step == 1 and not is_reordered):
                continue
            if dim == last and not is_reordered and start % step == size % step == 0:
                return values.unflatten(dim, (-1, step)), by_block.unsqueeze(-1)
            index = torch.arange(start, start + size, device=values.device) // step
            if groups is not None and is_reordered:
                index = torch.where(groups.view(-1) < 0, index, groups.view(-1).long())
            else:
                index -= start // step
            by_block = by_block.index_select(dim, index)
        return values, by_block


class _Tile(NamedTuple):
    weight: PackedWeight
    window: Chunk
    out: Tensor
    needed: dict[str, tuple[Numbers, Chunk]]

    @property
    def stored_bytes(self) -> int:
        windows = _stored_windows(self.needed)
        return sum(math.prod(window.shape) * tensor.dtype.itemsize for tensor, window in windows)


@dataclass(frozen=True)
class _Decoder(Source):
    """The location of each tensor is its `PackedWeight`."""

    def read_many(self, reads: Sequence[Read], reader: Reader, progress: Progress) -> None:
        batches = _batches(tile for read in reads for tile in _tiles(read))
        for batch, following in itertools.pairwise(itertools.chain(batches, [[]])):
            stored = [_reads_for(tile) for tile in batch]
            reader.read_many(read for each in stored for read in each.values())
            # The system fetches the next batch while this one is decoded.
            reader.prefetch(each for tile in following for each in _stored_windows(tile.needed))
            for tile in batch:
                _decode_(tile, stored.pop(0))
                progress(tile.out.nbytes)

    def prefetch(self, windows: Sequence[TensorWindow], reader: Reader) -> None:
        for tensor, window in windows:
            weight = tensor.location
            inner = Chunk(*map(_swapped, window)) if weight.is_transposed else window
            reader.prefetch(_stored_windows(weight.needed_for(inner)))


def _tiles(read: Read) -> Iterator[_Tile]:
    weight, out, offsets = read.tensor.location, read.out, read.offsets
    if weight.is_transposed:
        out, offsets = out.mT, _swapped(offsets)
    for chunk in chunks(out.shape, _TILE_NUMEL):
        window = chunk.shifted(offsets)
        yield _Tile(weight, window, out[chunk.slices], weight.needed_for(window))


def _batches(tiles: Iterable[_Tile]) -> Iterator[list[_Tile]]:
    batch: list[_Tile] = []
    nbytes = 0
    for tile in tiles:
        batch.append(tile)
        nbytes += tile.stored_bytes
        if nbytes >= _BATCH_BYTES or len(batch) >= _BATCH_TILES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


def _stored_windows(needed: dict[str, tuple[Numbers, Chunk]]) -> Iterator[TensorWindow]:
    return (part.stored_window(window) for part, window in needed.values())


def _reads_for(tile: _Tile) -> dict[str, Read]:
    reads = {}
    for name, (tensor, window) in zip(tile.needed, _stored_windows(tile.needed), strict=True):
        out = torch.empty(window.shape, dtype=tensor.dtype, device=tile.out.device)
        reads[name] = Read(tensor, out, window.offsets)
    return reads


def _decode_(tile: _Tile, stored: dict[str, Read]) -> None:
    parts = {name: part.values(stored[name].out, at) for name, (part, at) in tile.needed.items()}
    values = tile.weight.decoded(tile.window, parts).to(tile.weight.dtype)
    # A cast and a copy through strides are faster one after the other than as one.
    tile.out.copy_(values if tile.out.stride(-1) == 1 else values.to(tile.out.dtype))


def _swapped(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return *sizes[:-2], sizes[-1], sizes[-2]
