"""What a kernel is asked to do."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from shardinit.stream.forms import Formula


class Job(NamedTuple):
    """The checked arguments of `draw_`. A tuple, because one is made for every tensor."""

    formula: Formula
    key: int
    start: int
    steps: Sequence[int]
    row_starts: Tensor | None = None

    def narrow(self, dim: int, first: int, size: int) -> "Job":
        """The job for `out.narrow(dim, first, size)`."""
        row_starts = self.row_starts
        if dim == 0 and row_starts is not None:
            row_starts = row_starts.narrow(0, first, size)
        return self._replace(start=self.start + first * self.steps[dim], row_starts=row_starts)


Kernel = Callable[[Tensor, Job], None]
"""Fills a tensor that has elements and no overlap, and leaves its version alone."""


def split(out: Tensor, job: Job, most_elements: int) -> Iterator[tuple[Tensor, Job]]:
    """Cut `out` into views of at most `most_elements`, each with its own job."""
    if out.numel() <= most_elements:
        yield out, job
        return
    dim = max(range(out.dim()), key=lambda dim: (out.shape[dim] > 1, out.stride(dim)))
    stretch = max(1, most_elements // (out.numel() // out.shape[dim]))
    for first in range(0, out.shape[dim], stretch):
        size = min(stretch, out.shape[dim] - first)
        yield from split(out.narrow(dim, first, size), job.narrow(dim, first, size), most_elements)
