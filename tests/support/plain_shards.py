"""Plain tensors that name their windows with the attributes of torch's `CheckpointableTensor`."""

import itertools

import torch


def mark(tensor, global_shape, dim=0, starts=(0,), size=None):
    """Say that `tensor` holds, one after another along `dim`, the runs that begin at `starts`."""
    size = tensor.shape[dim] // len(starts) if size is None else size

    def along(value, others):
        return tuple(value if d == dim else other for d, other in enumerate(others))

    zeros = (0,) * tensor.ndim
    tensor.global_shape = tuple(global_shape)
    tensor.global_offsets = tuple(along(start, zeros) for start in starts)
    tensor.local_offsets = tuple(along(n * size, zeros) for n in range(len(starts)))
    tensor.local_sizes = (along(size, tensor.shape),) * len(starts)
    return tensor


def windows_of(whole, shard):
    """What `shard` should hold of `whole`, with zeros for its padding."""
    if not hasattr(shard, "global_shape"):
        return whole.detach()
    local = torch.zeros(shard.shape, dtype=whole.dtype)
    for start, at, size in zip(
        shard.global_offsets, shard.local_offsets, shard.local_sizes, strict=True
    ):
        local[_slices(at, size)] = whole.detach()[_slices(start, size)]
    return local


def _slices(offsets, sizes):
    pairs = zip(offsets, sizes, strict=True)
    return tuple(itertools.starmap(lambda at, size: slice(at, at + size), pairs))
