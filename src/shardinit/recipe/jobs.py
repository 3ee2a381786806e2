"""Fill tensors from recipes: many in one batch, or on demand as lazy tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from shardinit.kernels import release_freed_memory
from shardinit.layout import Piece, StridedRegion
from shardinit.recipe.gather import gather_rows
from shardinit.recipe.read_plans import ReadPlan, direct_source, plan_pieces
from shardinit.recipe.recipe import Recipe, check_scratch
from shardinit.recipe.replay import Replay, fill_plainly_
from shardinit.recipe.results import Results, ResultsBySeed
from shardinit.recipe.schedule import MAX_SCRATCH_BYTES
from shardinit.recipe.steps import Constant, Draw, saved_in
from shardinit.sources import LazyTensor, Progress, Read, Reader, Source, no_progress
from shardinit.stream import Window


class ReplayJob(NamedTuple):
    """Asks for each piece to be overwritten with its window of `recipe`."""

    name: str  # of the tensor, for errors
    recipe: Recipe
    pieces: Sequence[Piece]
    seed: int | None
    max_scratch_bytes: int = MAX_SCRATCH_BYTES


def replay_many_(
    jobs: Sequence[ReplayJob],
    reader: Reader,
    progress: Progress = no_progress,
    kept: ResultsBySeed | None = None,
) -> None:
    """Make the direct reads of all `jobs` in one batch, then compute the rest of each in turn.

    So a job that loads values must not share memory with another. No host syncs. `kept` is
    for a caller that will ask for more windows of the same recipes.
    """
    plans = [_plan(job) for job in jobs]
    reader.read_many([read for plan in plans if plan for read in plan.reads], progress)
    for job, plan in zip(jobs, plans, strict=True):
        try:
            if plan is None:
                for piece in job.pieces:
                    fill_plainly_(job.recipe.view.state, piece, job.seed)
                    progress(piece.tensor.nbytes)
            elif plan.steps:
                results = Results(job.seed) if kept is None else kept[job.seed]
                with torch.no_grad():
                    Replay(job.seed, reader, results, job.max_scratch_bytes).compute_(plan)
                read_bytes = sum(read.out.nbytes for read in plan.reads)
                progress(sum(piece.tensor.nbytes for piece in job.pieces) - read_bytes)
        except Exception as error:
            error.add_note(f"While filling {job.name}.")
            raise


def replay_rows(
    recipe: Recipe,
    rows: Tensor,
    columns: Sequence[slice],
    *,
    seed: int | None,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> Tensor:
    """Return `whole[rows][:, *columns]`. The cost follows the number of rows. No host syncs."""
    check_scratch("The table", recipe, max_scratch_bytes)
    region = recipe.view.region
    row = StridedRegion(region.offset, region.shape[1:], region.strides[1:])
    for dim, part in enumerate(columns):
        row = row.narrow(dim, *part.indices(row.shape[dim])[:2])
    with torch.no_grad(), Reader() as reader:
        return gather_rows(
            recipe.view, rows, row, Replay(seed, reader, Results(seed), max_scratch_bytes)
        )


def lazy_replay(
    key: str, recipe: Recipe, seed: int | None = None, max_scratch_bytes: int = MAX_SCRATCH_BYTES
) -> LazyTensor:
    """Return a lazy tensor whose windows are replayed from `recipe` as they are read."""
    job = ReplayJob(key, recipe, (), seed, max_scratch_bytes)
    return LazyTensor(key, recipe.shape, recipe.dtype, _Recipes(), job)


def copied_from(tensor: LazyTensor) -> LazyTensor | None:
    """Return the tensor whose elements a `lazy_replay` only passes on. Any other is its own."""
    if isinstance(tensor.source, _Recipes):
        return direct_source(tensor.location.recipe.view)
    return tensor


def read_by(tensor: LazyTensor) -> list[LazyTensor]:
    """Return the tensors that a `lazy_replay` is computed from. Any other is its own."""
    if isinstance(tensor.source, _Recipes):
        return saved_in(tensor.location.recipe.view)
    return [tensor]


@dataclass(frozen=True)
class _Recipes(Source):
    """The location of each tensor is a `ReplayJob` that has no pieces yet."""

    def read_many(self, reads: Sequence[Read], reader: Reader, progress: Progress) -> None:
        jobs = []
        for tensor, out, offsets in reads:
            name, recipe, _, seed, limit = tensor.location
            piece = Piece(out, Window(tensor.shape, offsets))
            cast = recipe.cast(out.dtype)  # or a wider `out` would skip the recipe's own rounding
            jobs.append(ReplayJob(name, cast, [piece], seed, limit))
        replay_many_(jobs, reader, progress, reader.resource(ResultsBySeed))
        release_freed_memory()


def _plan(job: ReplayJob) -> ReadPlan | None:
    """Return the job's read plan, or None for one draw or constant, which is one kernel call."""
    view = job.recipe.view
    if view.region == view.state.region and isinstance(view.state.step, (Draw, Constant)):
        return None
    check_scratch(job.name, job.recipe, job.max_scratch_bytes)
    return plan_pieces(view, job.pieces)
