"""Send many tensors from one rank to all others of a group, through one bounded buffer."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from shardinit.dtypes import as_bits
from shardinit.layout import Chunk, chunks

BUCKET_BYTES = 32 * 2**20
_ALIGNMENT = 16  # the largest itemsize


class Sent(NamedTuple):
    """A plain tensor to send or to overwrite. All ranks list the same shapes and dtypes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Tensor | None  # None on a rank that has no use for it


_Bucket = list[tuple[Sent, Chunk, slice]]  # each chunk with its place in the buffer


def buffer_for(tensors: Sequence[Sent], device: torch.device) -> Tensor:
    """Return a buffer through which any selection of `tensors` can be broadcast."""
    needed = sum(_aligned(math.prod(each.shape) * each.dtype.itemsize) for each in tensors)
    return torch.empty(min(needed, BUCKET_BYTES), dtype=torch.uint8, device=device)


def broadcast_(
    tensors: Sequence[Sent], group: ProcessGroup, sender: int, buffer: Tensor
) -> Exception | None:
    """Overwrite `tensors` with those of the group's rank `sender`, a bucket in each collective.

    An error in copying is returned, not raised, so that this rank stays in step with the others.
    """
    is_sender, errors = group.rank() == sender, []
    for bucket in _buckets(tensors):
        if is_sender:
            errors.append(_copy_(bucket, buffer, packs=True))
        dist.broadcast(buffer[: bucket[-1][2].stop], group=group, group_src=sender)
        if not is_sender:
            errors.append(_copy_(bucket, buffer, packs=False))
    return next((error for error in errors if error is not None), None)


def _copy_(bucket: _Bucket, buffer: Tensor, *, packs: bool) -> Exception | None:
    try:
        for (_, _, values), chunk, place in bucket:
            if values is not None:
                own = as_bits(values)[chunk.slices]
                packed = buffer[place].view(own.dtype).view(chunk.shape)
                (packed if packs else own).copy_(own if packs else packed)
    except Exception as error:
        return error
    return None


def _buckets(tensors: Sequence[Sent]) -> Iterator[_Bucket]:
    size = 0
    bucket: _Bucket = []
    for tensor in tensors:
        for chunk in chunks(tensor.shape, BUCKET_BYTES // tensor.dtype.itemsize):
            nbytes = math.prod(chunk.shape) * tensor.dtype.itemsize
            if bucket and size + nbytes > BUCKET_BYTES:
                yield bucket
                size, bucket = 0, []
            bucket.append((tensor, chunk, slice(size, size + nbytes)))
            size += _aligned(nbytes)
    if bucket:
        yield bucket


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT
