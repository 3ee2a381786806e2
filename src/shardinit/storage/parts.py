"""A tensor that several ranks saved, each its own part."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.layout import Chunk
from shardinit.storage.stored import Index, InFiles, InOneFile, Position, WindowRead


@dataclass(frozen=True, eq=False)
class Parts(InFiles):
    key: str
    folder: str
    sources: Mapping[Chunk, InOneFile]

    @property
    def position(self) -> Position:
        return next((source.position for source in self.sources.values()), (self.folder, 0))

    def windows(self, out: Tensor, offsets: Index) -> list[WindowRead]:
        window = Chunk(tuple(offsets), tuple(out.shape))
        commons = {part: part.overlap(window) for part in self.sources if _intersect(part, window)}
        if not _covers_once(list(commons.values()), window):
            raise CheckpointError(
                f"{self.folder} holds only a part of {self.key!r}, or parts from two saves. "
                "Put the files of every rank of one save in it, and no others."
            )
        return [
            WindowRead(
                self.sources[part], out[common.within(window).slices], common.within(part).offsets
            )
            for part, common in commons.items()
        ]


def _intersect(part: Chunk, window: Chunk) -> bool:
    for start, size, other, other_size in zip(*part, *window, strict=True):
        if not size or start >= other + other_size or other >= start + size:
            return False
    return True


def _covers_once(parts: Sequence[Chunk], window: Chunk) -> bool:
    """Boxes add up to another exactly if their corners do, counted with alternating signs."""
    cut = [d for d, size in enumerate(window.shape) if any(p.shape[d] != size for p in parts)]
    corners: Counter[Index] = Counter()
    for box, sign in [(window, -1), *((part, 1) for part in parts)]:
        for is_far in itertools.product((0, 1), repeat=len(cut)):
            corner = tuple(
                box.offsets[d] + far * box.shape[d] for d, far in zip(cut, is_far, strict=True)
            )
            corners[corner] += sign * (-1) ** sum(is_far)
    return not any(corners.values())
