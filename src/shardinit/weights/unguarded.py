"""Our own code need not be watched for edits, which costs microseconds for each attribute read."""

import contextlib
from collections.abc import Iterator

from shardinit._torch import no_subclass_functions


@contextlib.contextmanager
def no_guard() -> Iterator[None]:
    """A recording turns the guard on again for the user's code."""
    with no_subclass_functions():
        yield
