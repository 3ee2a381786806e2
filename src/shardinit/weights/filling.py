"""Fill every allocated shard from its source."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from shardinit.checkpoint import InFiles, Reads, Saved, expect, queueing_into
from shardinit.layout import Piece, Ranks, layout_of
from shardinit.model import ModelTensor
from shardinit.recipe import is_computed, saved_in
from shardinit.stream import Window
from shardinit.weights.allocation import Allocation
from shardinit.weights.plan import Plan
from shardinit.weights.saved_windows import as_is, windows_behind
from shardinit.weights.sources import Source

_ORDER = {"constructor": 0, "init": 0, "checkpoint": 1, "rule": 2}  # where tensors share memory


class _Fill(NamedTuple):
    target: ModelTensor
    source: Source
    pieces: Sequence[Piece]
    nbytes: int
    saved: Saved | None  # if the tensor is just that

    def run(self) -> None:
        try:
            if self.saved is None:
                self.source.fill_(self.pieces)
            else:
                for piece in self.pieces:
                    self.saved.read_(piece.tensor, tuple(piece.window.offsets))
        except Exception as error:
            error.add_note(f"While filling {self.target.name}.")
            raise

    @property
    def position(self) -> tuple[str, int]:
        for saved in [self.saved] if self.saved else saved_in(self.source.recipe.view):
            if isinstance(saved.reader, InFiles):
                return saved.reader.position
        return "", 0

    @property
    def storages(self) -> set[int]:
        return {piece.tensor.untyped_storage().data_ptr() for piece in self.pieces}


def fill_all(
    planned: Plan, allocations: dict[ModelTensor, Allocation], progress: bool | None
) -> None:
    # All at once: after a fill, which empties the processor's caches, Python is twice as slow.
    fills = [_fill(target, source, allocations[target]) for target, source in planned.sources]
    loads, storages = _plain_loads(fills)
    others = [fill for fill in fills if fill.target not in loads]
    total = sum(fill.nbytes for fill in fills)
    with _progress(total, progress) as advance, Reads(advance) as reads:
        with queueing_into(storages):
            for fill in sorted(loads.values(), key=lambda fill: fill.position):
                queued = reads.queued_bytes
                fill.run()
                advance(fill.nbytes - (reads.queued_bytes - queued))
        reads.finish()
        for fill in sorted(others, key=lambda fill: _ORDER[fill.source.kind]):
            if (view := fill.source.recipe.view).traits.is_saved:
                expect(windows_behind(view, fill.pieces))  # it reads one small chunk at a time
            fill.run()
            advance(fill.nbytes)


def _fill(target: ModelTensor, source: Source, allocation: Allocation) -> _Fill:
    view, values = source.recipe.view, allocation.values
    if type(values) is Tensor and values.numel():  # `layout_of` would take longer than the fill
        pieces: Sequence[Piece] = [Piece(values, _whole(values.shape))]
    else:
        pieces = layout_of(values).pieces
    saved = as_is(view) if view.traits.is_saved else None
    return _Fill(target, source, pieces, allocation.local_bytes, saved)


@functools.lru_cache(maxsize=1024)
def _whole(shape: tuple[int, ...]) -> Window:
    return Window(shape, (0,) * len(shape))


def _plain_loads(fills: list[_Fill]) -> tuple[dict[ModelTensor, _Fill], set[int]]:
    """The fills whose reads can wait for each other, and the addresses of their storages.

    Their saved values are only moved or cast, and no other tensor shares their memory.
    """
    loads = [
        fill
        for fill in fills
        if fill.saved
        or ((view := fill.source.recipe.view).traits.is_saved and not is_computed(view))
    ]
    if not loads:
        return {}, set()
    storages = {fill.target: fill.storages for fill in fills}
    users = Counter(storage for each in storages.values() for storage in each)
    alone = {storage for storage, count in users.items() if count == 1}
    return {fill.target: fill for fill in loads if storages[fill.target] <= alone}, alone


@contextlib.contextmanager
def _progress(total: int, wanted: bool | None) -> Iterator[Callable[[int], object]]:
    """By default, a bar appears after a second, on rank 0 of a terminal."""
    shown = sys.stderr is not None and (sys.stderr.isatty() if wanted is None else wanted)
    if not shown or Ranks.global_rank() != 0:
        yield lambda count: None
        return
    from tqdm import tqdm

    delay = 0 if wanted else 1
    with tqdm(
        desc="materialize", total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=delay
    ) as bar:
        yield bar.update
