"""Live beside `torch.compile` without importing it, which takes seconds."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch._compile import _disable_dynamo

from shardinit._torch.interrupts import undoing

COMPILER_MODULE = "torch._dynamo"


def is_compiler_imported() -> bool:
    """Until it is, nothing can be tracing."""
    return COMPILER_MODULE in sys.modules


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which would import the compiler at once."""
    return _disable_dynamo(function)


@contextlib.contextmanager
def keeping_inductor_setting() -> Iterator[None]:
    """Undo what `torch.use_deterministic_algorithms` does to the compiler's own setting."""
    from torch._inductor import config

    before = config.deterministic
    with undoing(lambda: setattr(config, "deterministic", before)):
        yield
