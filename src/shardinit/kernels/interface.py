"""What a kernel is asked to do."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from shardinit.layout import chunks
from shardinit.stream import Formula


class KernelArgs(NamedTuple):
    """The checked arguments of `draw_`. A tuple, because one is made for every tensor."""

    formula: Formula
    key: int
    start: int
    steps: Sequence[int]
    row_starts: Tensor | None = None


Kernel = Callable[[Tensor, KernelArgs], None]
"""Fills a tensor that has elements and no overlap, and leaves its version alone."""


def in_chunks(out: Tensor, args: KernelArgs, max_numel: int) -> Iterator[tuple[Tensor, KernelArgs]]:
    """Yield views of `out` of at most `max_numel` elements, each with the arguments to fill it."""
    for chunk in chunks(out.shape, max_numel):
        row_starts = None if args.row_starts is None else args.row_starts[chunk.slices[0]]
        start = args.start + chunk.start(args.steps)
        yield out[chunk.slices], args._replace(start=start, row_starts=row_starts)
