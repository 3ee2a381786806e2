"""The parts of a weight in 4 bits, as lazy tensors. A window quantises only the blocks it meets.

bitsandbytes' own kernels do the work, on the device that the window goes to. Blocks do not depend
on each other, so the bits are those of quantising the whole. The offset alone needs all scales.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from bitsandbytes import functional
from torch import Tensor

from shardinit._torch import no_modes
from shardinit.dtypes import copy_, dtype_name
from shardinit.integrations.bitsandbytes.layers import BLOCK_SIZE, NESTED_BLOCK_SIZE
from shardinit.recipe import Recipe, View, lazy_replay, saved_in
from shardinit.recording import tensor_of
from shardinit.sources import LazyTensor, Read, Reader, computed, summary

_READ_BLOCKS = 2**17  # 16 MiB of bfloat16
_KERNEL_BLOCKS = {
    "cpu": 2**12
}  # its temporaries take 30 bytes an element, and should stay in cache


def quantised_parts(name: str, flat: View, quant_type: str, *, nested: bool) -> dict[str, Tensor]:
    """Return recorded tensors for the parts of the saved weight `flat`. Nothing is read."""
    weight = _Weight(lazy_replay(name, Recipe(flat)), quant_type)
    stem = f"{name} as {quant_type} from {dtype_name(flat.dtype)}"  # ranks compare the keys
    part = functools.partial(computed, made_from=tuple(saved_in(flat)))
    count = weight.block_count
    scales = part(f"{stem}: scales", (count,), torch.int32, weight.serve_scales)
    codes = part(f"{stem}: codes", (_ceil(weight.numel, 2), 1), torch.uint8, weight.serve_codes)
    parts = {"weight": codes, "absmax": scales}
    if nested:
        parts["offset"] = summary(f"{stem}: offset", (1,), torch.int32, scales, _mean)
        packed = _PackedScales(weight, parts["offset"])
        parts["absmax"] = part(f"{stem}: packed scales", (count,), torch.uint8, packed.serve_bytes)
        shape = (_ceil(count, NESTED_BLOCK_SIZE),)
        parts["nested_absmax"] = part(f"{stem}: nested", shape, torch.int32, packed.serve_scales)
    maps = {name: torch.tensor(bits, dtype=torch.int32) for name, bits in _maps(quant_type).items()}
    if not nested:
        del maps["nested_quant_map"]
    return {name: tensor_of(lazy) for name, lazy in parts.items()} | maps


@functools.cache
def _maps(quant_type: str) -> dict[str, list[int]]:
    """Return the bits of the values that codes and packed scales stand for."""
    with no_modes():
        maps = {
            "quant_map": functional.get_4bit_type(quant_type, device="cpu"),
            "nested_quant_map": functional.create_dynamic_map(),
        }
        return {name: values.view(torch.int32).tolist() for name, values in maps.items()}


@dataclass(frozen=True, eq=False)
class _Weight:
    flat: LazyTensor
    quant_type: str

    @property
    def numel(self) -> int:
        return self.flat.shape[0]

    @property
    def block_count(self) -> int:
        return _ceil(self.numel, BLOCK_SIZE)

    def serve_codes(self, read: Read, reader: Reader) -> None:
        out, start, per_block = read.out[:, 0], read.offsets[0], BLOCK_SIZE // 2
        blocks = range(start // per_block, _ceil(start + len(out), per_block))
        scales = torch.empty(len(blocks), dtype=torch.float32, device=out.device)
        for first, values in self._chunks(blocks, reader, out.device):
            codes, state = functional.quantize_4bit(
                values, blocksize=BLOCK_SIZE, quant_type=self.quant_type
            )
            _copy_overlap_(out, start, codes.view(-1), first * per_block)
            _copy_overlap_(scales, blocks.start, state.absmax, first)
        reader.resource(_LastScales).keep(self, blocks, scales)

    def serve_scales(self, read: Read, reader: Reader) -> None:
        blocks = range(read.offsets[0], read.offsets[0] + len(read.out))
        copy_(read.out, self.scales(blocks, reader, read.out.device).view(torch.int32))

    def scales(self, blocks: range, reader: Reader, device: torch.device) -> Tensor:
        """Return the scales of `blocks`. Those that came with the codes are not read again."""
        out = torch.empty(len(blocks), dtype=torch.float32, device=device)
        last = reader.resource(_LastScales)
        # With no tallies: checksums count on each element being read once, which is for its code.
        edges = reader.resource(Reader)
        for missing in last.copy_known_(self, blocks, out):
            for first, values in self._chunks(missing, edges, device):
                _copy_overlap_(out, blocks.start, self._scales_of(values), first)
        last.keep(self, blocks, out)
        return out

    def _scales_of(self, values: Tensor) -> Tensor:
        scales: Tensor
        if len(values) % BLOCK_SIZE:  # kernels differ on a short last block that is all zeros
            scales = functional.quantize_4bit(values, blocksize=BLOCK_SIZE)[1].absmax
        else:
            scales = values.view(-1, BLOCK_SIZE).abs().amax(1).float()
        return scales

    def _chunks(
        self, blocks: range, reader: Reader, device: torch.device
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield the values of `blocks` in runs, each with the number of its first block."""
        step = _KERNEL_BLOCKS.get(device.type, _READ_BLOCKS)
        for first in blocks[::_READ_BLOCKS]:
            stop = min(min(first + _READ_BLOCKS, blocks.stop) * BLOCK_SIZE, self.numel)
            values = torch.empty(stop - first * BLOCK_SIZE, dtype=self.flat.dtype, device=device)
            reader.read_many([Read(self.flat, values, (first * BLOCK_SIZE,))])
            for number, run in enumerate(values.split(step * BLOCK_SIZE)):
                yield first + number * step, run


@dataclass(frozen=True, eq=False)
class _PackedScales:
    """A weight's scales under double quantisation."""

    weight: _Weight
    offset: LazyTensor

    def serve_bytes(self, read: Read, reader: Reader) -> None:
        (start,) = read.offsets
        first = start // NESTED_BLOCK_SIZE
        stop = _ceil(start + len(read.out), NESTED_BLOCK_SIZE)
        packed, _ = self._quantised(first, stop, reader, read.out.device)
        _copy_overlap_(read.out, start, packed, first * NESTED_BLOCK_SIZE)

    def serve_scales(self, read: Read, reader: Reader) -> None:
        (first,) = read.offsets
        _, scales = self._quantised(first, first + len(read.out), reader, read.out.device)
        copy_(read.out, scales.view(torch.int32))

    def _quantised(
        self, first: int, stop: int, reader: Reader, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        offset = torch.empty(1, dtype=torch.int32, device=device)
        reader.read_many([Read(self.offset, offset, (0,))])
        blocks = range(self.weight.block_count)[
            first * NESTED_BLOCK_SIZE : stop * NESTED_BLOCK_SIZE
        ]
        centred = self.weight.scales(blocks, reader, device) - offset.view(torch.float32)
        packed, state = functional.quantize_blockwise(centred, blocksize=NESTED_BLOCK_SIZE)
        return packed, state.absmax


class _LastScales(contextlib.AbstractContextManager["_LastScales"]):
    """The scales that a reader computed last. A layer's parts are filled one after the other."""

    def __init__(self) -> None:
        self._last: tuple[_Weight, range, Tensor] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._last = None

    def keep(self, weight: _Weight, blocks: range, scales: Tensor) -> None:
        self._last = weight, blocks, scales

    def copy_known_(self, weight: _Weight, blocks: range, out: Tensor) -> list[range]:
        """Fill what is known of `out`, the scales of `blocks`, and return the other blocks."""
        if self._last is None or self._last[0] is not weight:
            return [blocks]
        _, known, scales = self._last
        _copy_overlap_(out, blocks.start, scales, known.start)
        before = range(blocks.start, min(blocks.stop, known.start))
        return [before, range(max(blocks.start, known.stop), blocks.stop)]


def _mean(bits: Tensor) -> Tensor:
    return bits.view(torch.float32).mean().view(1).view(torch.int32)


def _copy_overlap_(out: Tensor, out_start: int, values: Tensor, start: int) -> None:
    """Copy the elements that two windows of one vector have in common."""
    first, stop = max(out_start, start), min(out_start + len(out), start + len(values))
    if first < stop:
        copy_(out[first - out_start : stop - out_start], values[first - start : stop - start])


def _ceil(count: int, size: int) -> int:
    return -(-count // size)
