"""The progress bar of work on many bytes."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from shardinit.ranks import Ranks
from shardinit.sources import Progress, no_progress


@contextlib.contextmanager
def progress_bar(title: str, total: Callable[[], int], wanted: bool | None) -> Iterator[Progress]:
    """Show a bar on rank 0. Unless `wanted` is given, do so after a second, on a terminal."""
    shown = sys.stderr is not None and (sys.stderr.isatty() if wanted is None else wanted)
    if not shown or Ranks.global_rank() != 0:
        yield no_progress
        return
    from tqdm import tqdm

    delay = 0 if wanted else 1
    with tqdm(
        desc=title, total=total(), unit="B", unit_scale=True, unit_divisor=1024, delay=delay
    ) as bar:
        yield bar.update
