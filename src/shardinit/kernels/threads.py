"""Run torch's CPU maths on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardinit._torch import undoing


@contextmanager
def one_thread() -> Iterator[None]:
    """Use one thread inside the block: the last bits of QR and of sums follow the thread count."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield
        return
    with undoing(lambda: torch.set_num_threads(threads)):
        torch.set_num_threads(1)
        yield
