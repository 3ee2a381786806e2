"""`fill`: the one way from named recipes to the memory that each rank holds."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from shardinit.materializing.agreement import agree_on_recipes
from shardinit.materializing.rank_seeds import Spread
from shardinit.ranks import Ranks
from shardinit.recipe import Recipe, ReplayJob, replay_many_, saved_in
from shardinit.sources import Progress, Reader, Tallies, no_progress, verify_reads

Place = Callable[[Mapping[str, Recipe]], contextlib.AbstractContextManager[Sequence[ReplayJob]]]
"""Takes the agreed recipes, finds or allocates this rank's pieces, and yields their jobs.

Its block ends once the pieces are written. It must make no collective.
"""


def fill(
    recipes: Mapping[str, Recipe],
    place: Place,
    ranks: Ranks,
    *,
    seed: int | None,
    spread_of: Callable[[str], Spread],
    once_agreed: Callable[[], object],
    order: Sequence[str] = (),
    same_tensors: bool = True,
    progress: bool | None = None,
    verify: bool = True,
) -> None:
    """Check that all ranks have the same recipes, then write each rank's pieces of them.

    Every rank calls it. If it raises on one rank, it raises on all.

    Args:
        recipes: The global values of each tensor, by name.
        place: Gives the pieces. Where two jobs share memory, the later one wins.
        ranks: Those that must agree and fail together.
        seed: Must be equal on all ranks. None if nothing is drawn.
        spread_of: Returns the ranks that hold the named tensor. If the recorded code set a seed
            of its own, the tensor takes that of the first of them.
        once_agreed: Is called before `place`, and may make collectives.
        order: Names that must come in the same order on all ranks that have them.
        same_tensors: False if ranks may have different names, as pipeline stages do.
        progress: Whether rank 0 shows a bar. By default it does after a second, on a terminal.
        verify: Whether saved tensors that the ranks read whole must match their checksums.
    """
    if ranks.groups:
        recipes = agree_on_recipes(recipes, ranks, seed, spread_of, order, same_tensors)
    once_agreed()
    # All jobs are made first: after a fill, which empties the processor's caches, Python is slow.
    tallies: Tallies | None = {} if verify and not ranks.is_fake else None
    with ranks.fail_together() as has_checksums:
        saved = [] if tallies is None else [t for r in recipes.values() for t in saved_in(r.view)]
        for tensor in saved:
            tensor.check_headers()
        with place(recipes) as jobs:
            _write_all(jobs, progress, tallies)
        has_checksums.is_set = bool(tallies)
    if has_checksums.is_set:
        verify_reads(tallies or {}, ranks, saved)


def _write_all(jobs: Sequence[ReplayJob], progress: bool | None, tallies: Tallies | None) -> None:
    with _progress_bar(jobs, progress) as advance, Reader(tallies) as reader:
        for batch in _batches(jobs):
            replay_many_(batch, reader, advance)


def _batches(jobs: Sequence[ReplayJob]) -> Sequence[Sequence[ReplayJob]]:
    """Give a job that shares memory with another a batch of its own, so that their order holds."""
    if not any(job.recipe.view.traits.is_saved for job in jobs):
        return [jobs]
    storages = [{p.tensor.untyped_storage().data_ptr() for p in job.pieces} for job in jobs]
    users = Counter(storage for each in storages for storage in each)
    batches: list[list[ReplayJob]] = [[]]
    for job, own in zip(jobs, storages, strict=True):
        if any(users[storage] > 1 for storage in own):
            batches.append([job])
        else:
            batches[0].append(job)
    return batches


@contextlib.contextmanager
def _progress_bar(jobs: Sequence[ReplayJob], wanted: bool | None) -> Iterator[Progress]:
    shown = sys.stderr is not None and (sys.stderr.isatty() if wanted is None else wanted)
    if not shown or Ranks.global_rank() != 0:
        yield no_progress
        return
    from tqdm import tqdm

    total = sum(piece.tensor.nbytes for job in jobs for piece in job.pieces)
    delay = 0 if wanted else 1
    with tqdm(
        desc="materialize", total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=delay
    ) as bar:
        yield bar.update
