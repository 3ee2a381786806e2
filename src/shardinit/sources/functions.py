"""Lazy tensors that a function serves, one read at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.errors import CheckpointError
from shardinit.sources.lazy_tensors import LazyTensor, Progress, Read, Reader, Source


@dataclass(frozen=True)
class _Functions(Source):
    def read_many(self, reads: Sequence[Read], reader: Reader, progress: Progress) -> None:
        for read in reads:
            read.tensor.location(read, reader)
            progress(read.out.nbytes)


def computed(
    key: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    serve: Callable[[Read, Reader], None],
    *,
    stamp: bytes = b"",
    made_from: tuple[LazyTensor, ...] = (),
) -> LazyTensor:
    """Return a tensor for which `serve(read, reader)` overwrites `read.out`."""
    return LazyTensor(key, shape, dtype, _Functions(), serve, stamp, made_from)


def in_memory(key: str, tensor: Tensor) -> LazyTensor:
    """Return a lazy tensor that copies its windows from the plain `tensor`."""
    return computed(key, tuple(tensor.shape), tensor.dtype, partial(_copy_window_, tensor.detach()))


def unreadable(key: str, shape: tuple[int, ...], problem: str) -> LazyTensor:
    """Return a tensor that raises `problem`, but only if its values are read."""
    return computed(key, shape, torch.float32, partial(_refuse, problem))


def _copy_window_(tensor: Tensor, read: Read, reader: Reader) -> None:
    copy_(read.out, tensor[read.window.slices])


def _refuse(problem: str, read: Read, reader: Reader) -> None:
    raise CheckpointError(
        f"{problem} Convert it, or leave it out with key_map={{{read.tensor.key!r}: None}} and "
        "initialise it through allow_missing."
    )
