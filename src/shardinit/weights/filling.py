"""Fill every allocated shard from its source."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from shardinit.layout import Ranks, layout_of
from shardinit.model import ModelTensor
from shardinit.weights.allocation import Allocation
from shardinit.weights.plan import Plan

_ORDER = {"constructor": 0, "init": 0, "checkpoint": 1, "rule": 2}  # where tensors share memory


def fill_all(
    planned: Plan, allocations: dict[ModelTensor, Allocation], progress: bool | None
) -> None:
    # All at once: after a fill, which empties the processor's caches, Python is twice as slow.
    pieces = {target: layout_of(made.values).pieces for target, made in allocations.items()}
    with _progress(sum(a.local_bytes for a in allocations.values()), progress) as advance:
        for target, source in sorted(planned.sources, key=lambda pair: _ORDER[pair[1].kind]):
            try:
                source.fill_(pieces[target])
            except Exception as error:
                error.add_note(f"While filling {target.name}.")
                raise
            advance(allocations[target].local_bytes)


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
