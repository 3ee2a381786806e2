"""Serve a copy request from a source that can give only rectangular windows, such as a file."""

import math
from collections.abc import Iterator, Sequence

from shardinit.layout.chunking import Chunk
from shardinit.layout.regions import CopyRequest, StridedRegion, translate
from shardinit.stream import contiguous_strides

_WORTH_A_READ = 2**14  # elements: fetching this many too much costs less than asking twice


def as_windows(
    request: CopyRequest, region: StridedRegion, max_numel: int
) -> Iterator[tuple[Chunk, CopyRequest]]:
    """Windows of the tensor at `region` that hold `request`, each with the request into it.

    Those requests address their window as a contiguous tensor. A window that has no `direct_out`
    must be staged, so it has at most `max_numel` elements.
    """
    # With gaps between the rows, `translate` merges no dims, and an address decodes to an index.
    spaced = contiguous_strides([2 * size + 1 for size in region.shape])
    work = translate(request, region, StridedRegion(0, region.shape, spaced))
    for part in work:  # it grows
        sizes, strides = part.source.shape, part.source.strides
        moves = [_index(s if n > 1 else 0, spaced) for n, s in zip(sizes, strides, strict=True)]
        shape = _index(part.source.last - part.source.offset + sum(spaced), spaced)
        inner = tuple(Chunk(move, ()).start(contiguous_strides(shape)) for move in moves)
        into = CopyRequest(part.out, StridedRegion(0, sizes, inner))
        limit = min(max_numel, max(2 * part.source.numel, _WORTH_A_READ))
        if math.prod(shape) <= limit or direct_out(into, shape):
            yield Chunk(_index(part.source.offset, spaced), shape), into
        else:
            dim = max(range(len(sizes)), key=lambda dim: (sizes[dim] > 1, strides[dim]))
            for half in ((0, sizes[dim] // 2), (sizes[dim] // 2, sizes[dim])):
                work.append(CopyRequest(*(each.narrow(dim, *half) for each in part)))


def direct_out(request: CopyRequest, shape: tuple[int, ...]) -> StridedRegion | None:
    """The request's output in the window's `shape`, if the window can be written straight in."""
    window = StridedRegion.contiguous(shape)
    if request.source.numel != window.numel or not request.source.is_dense:
        return None
    (_, out), *more = translate(CopyRequest.of(window), request.source, request.out)
    return None if more or out.shape != shape else out


def _index(address: int, strides: Sequence[int]) -> tuple[int, ...]:
    index = []
    for stride in strides:
        position, address = divmod(address, stride)
        index.append(position)
    return tuple(index)
