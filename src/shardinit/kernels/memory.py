"""Allocate memory that is about to be overwritten.

On the CPU, the first touch of small pages costs more than the draw, so we ask for huge ones.
"""

import ctypes
import functools
import itertools
import mmap
import sys
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, UntypedStorage

from shardinit.stream import contiguous_strides

_HUGE_PAGE = 2**21
_BLOCK_BYTES = 64 * 2**20  # a block is freed with the last of its storages
_ALIGNMENT = 64  # as that of torch's allocator


def allocate(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """An uninitialised tensor of any dtype, which torch's deterministic mode does not fill."""
    strides = contiguous_strides(shape) if strides is None else strides
    if torch.are_deterministic_algorithms_enabled():
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        storage = UntypedStorage(0 if 0 in shape else span * dtype.itemsize, device=device)
        tensor = _on_storage(storage, dtype, shape, strides)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.untyped_storage().device.type == "cpu":
        _advise_huge_pages(tensor.data_ptr(), tensor.untyped_storage().nbytes())
    return tensor


def allocate_together(sizes: Iterable[int]) -> Iterator[Tensor]:
    """Bytes on the CPU that share huge pages. Each has its own storage, which cannot be resized.

    A shard among a thousand is smaller than one such page.
    """
    for block in _blocks(sizes):
        *starts, total = itertools.accumulate(map(_aligned, block), initial=0)
        spare = _HUGE_PAGE if total >= _HUGE_PAGE else 0  # to start at a page. It stays untouched.
        memory = UntypedStorage(total + spare, device="cpu")
        first = -memory.data_ptr() % _HUGE_PAGE if spare else 0
        _advise_huge_pages(memory.data_ptr() + first, total)
        for start, size in zip(starts, block, strict=True):
            storage = memory[first + start : first + start + size]
            yield _on_storage(storage, torch.uint8, (size,), (1,))


def _on_storage(
    storage: UntypedStorage, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """A tensor at the start of `storage`. It is no view, and its version is 0."""
    # In deterministic mode, `torch.empty` refuses some dtypes even with no elements.
    blank = torch.empty(0, dtype=torch.uint8, device=storage.device).view(dtype)
    return blank.set_(storage, 0, shape, strides).data


def _blocks(sizes: Iterable[int]) -> list[list[int]]:
    blocks: list[list[int]] = []
    room = -1
    for size in sizes:
        if size > room:
            blocks.append([])
            room = _BLOCK_BYTES
        blocks[-1].append(size)
        room -= size
    return blocks


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _advise_huge_pages(address: int, length: int) -> None:
    """For those that lie wholly in the range. A refusal only costs time."""
    first = -(-address // _HUGE_PAGE) * _HUGE_PAGE
    whole_pages = (address + length - first) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and whole_pages > 0:
        _libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(whole_pages), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
