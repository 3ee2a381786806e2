"""Fill every allocated shard from its source."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from shardinit.checkpoint import InFiles, Reads, queueing_into
from shardinit.layout import Piece, Ranks, layout_of
from shardinit.model import ModelTensor
from shardinit.recipe import is_computed, saved_in
from shardinit.weights.allocation import Allocation
from shardinit.weights.plan import Plan
from shardinit.weights.sources import Source

_ORDER = {"constructor": 0, "init": 0, "checkpoint": 1, "rule": 2}  # where tensors share memory


def fill_all(
    planned: Plan, allocations: dict[ModelTensor, Allocation], progress: bool | None
) -> None:
    # All at once: after a fill, which empties the processor's caches, Python is twice as slow.
    pieces = {target: layout_of(made.values).pieces for target, made in allocations.items()}
    loads = _plain_loads(planned, pieces)
    others = [(target, source) for target, source in planned.sources if target not in loads]
    total = sum(allocation.local_bytes for allocation in allocations.values())
    with _progress(total, progress) as advance, Reads(advance) as reads:
        for target, source in loads.items():
            queued = reads.queued_bytes
            with queueing_into(_storages(pieces[target])):
                _fill_(target, source, pieces[target])
            advance(allocations[target].local_bytes - (reads.queued_bytes - queued))
        reads.finish()
        for target, source in sorted(others, key=lambda pair: _ORDER[pair[1].kind]):
            _fill_(target, source, pieces[target])
            advance(allocations[target].local_bytes)


def _fill_(target: ModelTensor, source: Source, pieces: Sequence[Piece]) -> None:
    try:
        source.fill_(pieces)
    except Exception as error:
        error.add_note(f"While filling {target.name}.")
        raise


def _plain_loads(
    planned: Plan, pieces: Mapping[ModelTensor, Sequence[Piece]]
) -> dict[ModelTensor, Source]:
    """The tensors whose reads can wait for each other, in the order of the files.

    Their saved values are only moved or cast, and no other tensor shares their memory.
    """
    saved = [pair for pair in planned.sources if pair[1].recipe.view.traits.is_saved]
    if not saved:
        return {}
    users = Counter(storage for held in pieces.values() for storage in _storages(held))
    loads = [
        (target, source)
        for target, source in saved
        if not is_computed(source.recipe.view)
        and all(users[storage] == 1 for storage in _storages(pieces[target]))
    ]
    return dict(sorted(loads, key=lambda pair: _position(pair[1])))


def _storages(pieces: Sequence[Piece]) -> set[int]:
    return {piece.tensor.untyped_storage().data_ptr() for piece in pieces}


def _position(source: Source) -> tuple[str, int]:
    readers = (saved.reader for saved in saved_in(source.recipe.view))
    return next((reader.position for reader in readers if isinstance(reader, InFiles)), ("", 0))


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
