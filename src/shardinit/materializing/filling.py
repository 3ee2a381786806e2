"""`fill`: the one way from named recipes to the memory that each rank holds."""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch

from shardinit.materializing.agreement import agree_on_recipes
from shardinit.materializing.progress import progress_bar
from shardinit.materializing.rank_seeds import Spread
from shardinit.materializing.replicas import Replicas
from shardinit.materializing.same_files import check_same_files
from shardinit.ranks import Ranks
from shardinit.recipe import Recipe, ReplayJob, direct_source, replay_many_, saved_in
from shardinit.sources import LazyTensor, Reader, Tallies, is_summary, pool_summaries, verify_reads

Place = Callable[[Mapping[str, Recipe]], contextlib.AbstractContextManager[Sequence[ReplayJob]]]
"""Takes the agreed recipes, finds or allocates this rank's pieces, and yields their jobs.

Its block ends once the pieces are written. It must make no collective.
"""

Run = Callable[[Callable[[], None]], None]
"""Calls the work that it is given. `Exchange.run` is one: it serves other ranks meanwhile."""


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
    run: Run = operator.call,
) -> None:
    """Check that all ranks have the same recipes, then write each rank's pieces of them.

    Every rank calls it. If it raises on one rank, it raises on all. Replicas divide the reading
    of saved values among them.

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
        verify: Whether saved tensors that the ranks read whole must match their checksums,
            and whether their copies of the files are compared.
        run: Every rank reads its values inside one call of this.
    """
    is_loading_together = False
    if ranks.groups:
        recipes, is_loading = agree_on_recipes(recipes, ranks, seed, spread_of, order, same_tensors)
        is_loading_together = is_loading and not ranks.is_fake
    tallies: Tallies | None = {} if verify and not ranks.is_fake else None
    saved = [] if tallies is None else [t for r in recipes.values() for t in saved_in(r.view)]
    if is_loading_together:
        check_same_files(saved, ranks, progress)
    once_agreed()
    with contextlib.ExitStack() as placed:

        def make_jobs() -> Sequence[ReplayJob]:
            # All at once: after a fill, which empties the processor's caches, Python is slow.
            for tensor in saved:
                tensor.check_headers()
            return placed.enter_context(place(recipes))

        if is_loading_together:
            with ranks.fail_together() as has_summaries:
                replicas = Replicas(jobs := make_jobs(), files_are_compared=verify)
                summaries, device = _summaries(jobs)
                has_summaries.is_set = bool(summaries)
            if has_summaries.is_set:
                pool_summaries(summaries, ranks, device)
            with ranks.fail_together():
                jobs = replicas.divide(ranks)
                run(lambda: _write_all(jobs, progress, tallies))
        with ranks.fail_together() as has_checksums, placed:
            if is_loading_together:
                replicas.pass_on()
            else:
                run(lambda: _write_all(make_jobs(), progress, tallies))
            has_checksums.is_set = bool(tallies)
    if has_checksums.is_set:
        verify_reads(tallies or {}, ranks, saved)


def _summaries(jobs: Sequence[ReplayJob]) -> tuple[list[LazyTensor], torch.device]:
    """Return the summaries that `jobs` copy, and the device that those go to."""
    sources = ((direct_source(job.recipe.view), job) for job in jobs if job.pieces)
    found = {s: job.pieces[0].tensor.device for s, job in sources if s and is_summary(s)}
    return list(found), next(iter(found.values()), torch.device("cpu"))


def _write_all(jobs: Sequence[ReplayJob], progress: bool | None, tallies: Tallies | None) -> None:
    def total() -> int:
        return sum(piece.tensor.nbytes for job in jobs for piece in job.pieces)

    with progress_bar("materialize", total, progress) as advance, Reader(tallies) as reader:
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
