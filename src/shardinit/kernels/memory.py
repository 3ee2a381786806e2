"""Allocate memory that is about to be overwritten."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardinit.stream import contiguous_strides

_HUGE_PAGE = 2**21  # the first touch of small pages costs more than the draw
_MADV_COLLAPSE = 25  # since Linux 6.1
_MAX_GROWTH = 64 * 2**20  # above one chunk's scratch, which costs page faults after each release
_least_resident = sys.maxsize


def allocate(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | str,
    strides: Sequence[int] | None = None,
) -> Tensor:
    """Return an uninitialised tensor of any dtype, also in torch's deterministic mode."""
    strides = contiguous_strides(shape) if strides is None else strides
    if torch.are_deterministic_algorithms_enabled():
        tensor = _on_raw_storage(shape, dtype, device, strides)
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * _HUGE_PAGE and _has_huge_pages():
        storage = tensor.untyped_storage()
        if storage.device.type == "cpu":
            _advise(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), mmap.MADV_HUGEPAGE)
    return tensor


def _on_raw_storage(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device | str, strides: Sequence[int]
) -> Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch.UntypedStorage(0 if 0 in shape else span * dtype.itemsize, device=device)
    # In deterministic mode, `torch.empty` refuses some dtypes even with no elements.
    blank = torch.empty(0, dtype=torch.uint8, device=device).view(dtype)
    return blank.set_(storage, 0, shape, strides).data  # no view, and version 0


def share_huge_pages(tensors: Iterable[Tensor]) -> None:
    """Put new tensors that are neighbours in memory on huge pages together.

    A shard among a thousand is smaller than a huge page. Each keeps its own storage. The allocator
    has already touched a small page before each, so the system must be asked to merge those.
    """
    if not _has_huge_pages():
        return
    runs: list[list[int]] = []
    for start, size in sorted((t.data_ptr(), t.nbytes) for t in tensors if t.is_cpu):
        if runs and start - runs[-1][1] <= 2 * mmap.PAGESIZE:
            runs[-1][1] = max(runs[-1][1], start + size)
        else:
            runs.append([start, start + size])
    for start, stop in runs:
        _advise(start, stop, mmap.MADV_HUGEPAGE)
        _advise(start, stop, _MADV_COLLAPSE)


def release_freed_memory() -> None:
    """Have glibc give back the free parts of its heap, if the process has grown much since it did.

    Small objects that stay, made between large aligned ones that go, keep those from being reused.
    So a long job that holds little would still grow without end.
    """
    global _least_resident
    if sys.platform != "linux" or not hasattr(_libc(), "malloc_trim"):
        return
    _least_resident = min(_least_resident, resident := _resident_bytes())
    if resident > _least_resident + _MAX_GROWTH:
        _libc().malloc_trim(0)
        _least_resident = _resident_bytes()


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    except OSError:  # /proc is not mounted
        return 0


def _advise(start: int, stop: int, advice: int) -> None:
    """Call `madvise` on the huge pages that lie wholly in the range. A refusal only costs time."""
    first, last = -(-start // _HUGE_PAGE) * _HUGE_PAGE, stop // _HUGE_PAGE * _HUGE_PAGE
    if first < last:
        _libc().madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), advice)


@functools.cache
def _has_huge_pages() -> bool:
    """Return whether the system has huge pages on. `MADV_COLLAPSE` would ignore that setting."""
    try:
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
