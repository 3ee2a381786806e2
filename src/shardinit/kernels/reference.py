"""The reference backend: the stream's NumPy definition, applied to a CPU tensor."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardinit.kernels.interface import KernelArgs, in_chunks
from shardinit.stream import elements, words_at

_PART = 2**13  # elements; NumPy's temporaries then stay in the cache


def fill_(out: Tensor, args: KernelArgs) -> None:
    for part, part_args in in_chunks(out.data, args, _PART):
        words = words_at(args.key, _global_indices(part.shape, part_args).ravel())
        part.copy_(torch.from_numpy(elements(args.formula, words)).view(out.dtype).view(part.shape))


def _global_indices(shape: torch.Size, args: KernelArgs) -> NDArray[np.uint64]:
    indices = np.array(args.start, np.uint64)
    for dim, (size, step) in enumerate(zip(shape, args.steps, strict=True)):
        along = np.arange(size, dtype=np.uint64) * np.uint64(step)
        if dim == 0 and args.row_starts is not None:
            along += args.row_starts.numpy().astype(np.uint64)
        indices = np.add.outer(indices, along)
    return indices
