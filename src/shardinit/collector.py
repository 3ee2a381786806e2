"""Pause Python's garbage collector while many objects are made that all stay alive."""

import contextlib
import gc
from collections.abc import Iterator

from shardinit._torch import undoing


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Turn collection off. Each full one walks the heap, which doubles a large model's time."""
    if not gc.isenabled():
        yield
        return
    with undoing(gc.enable):
        gc.disable()
        yield
