"""Fill every allocated shard from its source."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor

from shardinit.layout import Piece, layout_of
from shardinit.materializing.allocation import Allocation
from shardinit.materializing.plan import Plan
from shardinit.materializing.sources import Source
from shardinit.model import ModelTensor
from shardinit.ranks import Ranks
from shardinit.recipe import ReplayJob, replay_many_
from shardinit.sources import Progress, Reader, no_progress
from shardinit.stream import Window

_ORDER = {"constructor": 0, "init": 0, "checkpoint": 1, "rule": 2}  # where tensors share memory


def fill_all(
    planned: Plan, allocations: dict[ModelTensor, Allocation], progress: bool | None
) -> None:
    # All at once: after a fill, which empties the processor's caches, Python is twice as slow.
    sources = sorted(planned.sources, key=lambda pair: _ORDER[pair[1].kind])
    jobs = [_job(target, source, allocations[target].values) for target, source in sources]
    total = sum(allocations[target].local_bytes for target, _ in sources)
    with _progress(total, progress) as advance, Reader() as reader:
        for batch in _batches(jobs):
            replay_many_(batch, reader, advance)


def _job(target: ModelTensor, source: Source, values: Tensor) -> ReplayJob:
    if type(values) is Tensor and values.numel():  # `layout_of` would take longer than the fill
        pieces: Sequence[Piece] = [Piece(values, _whole(values.shape))]
    else:
        pieces = layout_of(values).pieces
    return ReplayJob(target.name, source.recipe, pieces, source.seed, source.max_scratch_bytes)


@functools.lru_cache(maxsize=1024)
def _whole(shape: tuple[int, ...]) -> Window:
    return Window(shape, (0,) * len(shape))


def _batches(jobs: list[ReplayJob]) -> list[list[ReplayJob]]:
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
def _progress(total: int, wanted: bool | None) -> Iterator[Progress]:
    """By default, a bar appears after a second, on rank 0 of a terminal."""
    shown = sys.stderr is not None and (sys.stderr.isatty() if wanted is None else wanted)
    if not shown or Ranks.global_rank() != 0:
        yield no_progress
        return
    from tqdm import tqdm

    delay = 0 if wanted else 1
    with tqdm(
        desc="materialize", total=total, unit="B", unit_scale=True, unit_divisor=1024, delay=delay
    ) as bar:
        yield bar.update
