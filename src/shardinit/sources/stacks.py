"""Many lazy tensors as one, such as the experts of a layer, which checkpoints hold one by one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardinit.layout import Chunk
from shardinit.sources.lazy_tensors import LazyTensor, Progress, Read, Reader, Source, TensorWindow

_MAX_READS = 4096  # that exist at once. Each has a view, which can outweigh its elements.


def stacked(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Return `torch.stack(parts)`. They must have one shape and one dtype."""
    first, parts = parts[0], tuple(parts)
    key, shape = f"{first.key} to {parts[-1].key}", (len(parts), *first.shape)
    made_from = tuple(each for part in parts for each in part.made_from or [part])
    return LazyTensor(key, shape, first.dtype, _Stacks(), parts, made_from=made_from)


@dataclass(frozen=True)
class _Stacks(Source):
    """The location of each tensor is the tuple of its parts."""

    def read_many(self, reads: Sequence[Read], reader: Reader, progress: Progress) -> None:
        of_parts = _reads_of_parts(reads)
        while batch := list(itertools.islice(of_parts, _MAX_READS)):
            reader.read_many(batch, progress)

    def prefetch(self, windows: Sequence[TensorWindow], reader: Reader) -> None:
        reader.prefetch(
            TensorWindow(part, Chunk(offsets[1:], shape[1:]))
            for tensor, (offsets, shape) in windows
            for part in tensor.location[offsets[0] : offsets[0] + shape[0]]
        )


def _reads_of_parts(reads: Iterable[Read]) -> Iterator[Read]:
    for tensor, out, offsets in reads:
        first, inner = offsets[0], offsets[1:]
        for part, place in zip(tensor.location[first : first + len(out)], out, strict=True):
            yield Read(part, place, inner)
