"""The reference backend: the stream's NumPy definition, applied to a CPU tensor."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardinit.kernels.job import Job, split
from shardinit.stream.philox import words_at
from shardinit.stream.reference import elements

_PART = 2**13  # elements; NumPy's temporaries then stay in the cache


def fill_(out: Tensor, job: Job) -> None:
    for part, part_job in split(out.data, job, _PART):
        words = words_at(job.key, _global_indices(part.shape, part_job).ravel())
        part.copy_(torch.from_numpy(elements(job.formula, words)).view(out.dtype).view(part.shape))


def _global_indices(shape: torch.Size, job: Job) -> NDArray[np.uint64]:
    indices = np.array(job.start, np.uint64)
    for dim, (size, step) in enumerate(zip(shape, job.steps, strict=True)):
        along = np.arange(size, dtype=np.uint64) * np.uint64(step)
        if dim == 0 and job.row_starts is not None:
            along += job.row_starts.numpy().astype(np.uint64)
        indices = np.add.outer(indices, along)
    return indices
