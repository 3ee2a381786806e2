"""Our own code need not be watched for edits, which costs microseconds for each attribute read."""

import contextlib
from collections.abc import Iterator

from shardinit._torch import no_autocast, no_subclass_functions


@contextlib.contextmanager
def no_guard() -> Iterator[None]:
    """A recording turns the guard on again for the user's code. The caller's autocast stays off."""
    with no_subclass_functions(), no_autocast():
        yield
