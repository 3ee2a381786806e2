"""The patches that make other libraries' loaders give deferred tensors during a recording."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

# `integrations/` fills this. An entry must not import its library.
LIBRARY_PATCHES: list[Callable[[], AbstractContextManager[object]]] = []


@contextmanager
def patching_libraries() -> Iterator[None]:
    """Apply every library's patches. Inside another such block, this costs next to nothing."""
    with ExitStack() as stack:
        for patches in LIBRARY_PATCHES:
            stack.enter_context(patches())
        yield
