"""Whether torch will let a tensor object take other contents."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from shardinit._torch.interrupts import undoing


def can_swap(tensor: Tensor) -> bool:
    """False while a profiler that has seen `tensor` is alive. Only a swap itself can tell."""
    try:
        torch._C._swap_tensor_impl(tensor, tensor)
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hide this thread's ops from profilers, which would hold on to their inputs."""
    with undoing(lambda: torch._C._autograd._enable_record_function(True)):
        torch._C._autograd._enable_record_function(False)
        yield
