"""Allocate memory that is about to be overwritten."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from shardinit.stream import contiguous_strides

_HUGE_PAGE = 2**21


def allocate(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """An uninitialised tensor of any dtype, which torch's deterministic mode does not fill."""
    shape, strides = tuple(shape), tuple(contiguous_strides(shape) if strides is None else strides)
    if torch.are_deterministic_algorithms_enabled():
        tensor = _on_raw_storage(shape, dtype, device, strides)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * _HUGE_PAGE and tensor.untyped_storage().device.type == "cpu":
        _advise_huge_pages(tensor.data_ptr(), tensor.untyped_storage().nbytes())
    return tensor


def _on_raw_storage(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, strides: Sequence[int]
) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.UntypedStorage(0 if 0 in shape else span * dtype.itemsize, device=device)
    # In deterministic mode, `torch.empty` refuses some dtypes even with no elements.
    blank = torch.empty(0, dtype=torch.uint8, device=device).view(dtype)
    return blank.set_(storage, 0, shape, strides).data  # no view, and version 0


def _advise_huge_pages(address: int, length: int) -> None:
    """First touch of small pages costs more than the draw. A refusal only costs that time."""
    if sys.platform == "linux":
        first = -(-address // _HUGE_PAGE) * _HUGE_PAGE
        whole_pages = (address + length - first) // _HUGE_PAGE * _HUGE_PAGE
        _libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(whole_pages), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
