"""Cut a box into tiles of bounded size, and copy between tensors of any dtype."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Index = tuple[int, ...]


def tiles(box: Sequence[int], within: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Cover `box` in row-major order, with tiles that each span at most `limit` elements.

    The span runs from a tile's first element to its last, in a contiguous tensor of shape
    `within`. It is what counts for a mapped file, where a few columns touch every page.
    """
    if 0 in box:
        return
    steps = [max(1, limit // math.prod(within[dim + 1 :])) for dim in range(len(box))]
    cuts = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(box, steps, strict=True)
    ]
    yield from itertools.product(*cuts)


def shifted(tile: Sequence[slice], offsets: Sequence[int]) -> tuple[slice, ...]:
    """`tile`, moved by `offsets`."""
    return tuple(
        slice(cut.start + by, cut.stop + by) for cut, by in zip(tile, offsets, strict=True)
    )


def copy_(out: Tensor, values: Tensor) -> None:
    """`out.copy_(values)`, also for packed dtypes, which torch cannot copy through strides."""
    if out.dtype == values.dtype and out.dtype.itemsize == 1:
        out, values = out.view(torch.uint8), values.view(torch.uint8)
    out.copy_(values)


def raw_bytes(tensor: Tensor) -> memoryview:
    """The bytes of a tensor in row-major order. Copies unless it is contiguous and on the CPU."""
    if tensor.dtype.itemsize == 1:
        tensor = tensor.view(torch.uint8)
    flat = tensor.contiguous().cpu().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
