"""Refuse a bad draw before anything is written."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardinit.dtypes import dtype_name
from shardinit.layout import StridedRegion
from shardinit.stream import INDEX_LIMIT, Distribution, Formula, formula_of

_MOST_OFFSETS_TO_LIST = 2**19


def check_draw(out: Tensor, distribution: Distribution) -> None:
    """Raise if `out` cannot hold a draw of `distribution`. Reads no values."""
    checked_formula(out, distribution)


def checked_formula(out: Tensor, distribution: Distribution) -> Formula:
    formula = formula_of(distribution, dtype_name(out.dtype))
    if out.layout != torch.strided:
        raise TypeError(f"tensor must be dense, but its layout is {out.layout}.")
    if out.is_neg():
        raise ValueError("tensor is a negated view, as after conj().imag. Fill a clone() of it.")
    if not out.is_contiguous() and _may_overlap(out):
        raise ValueError(
            f"tensor has elements that overlap in memory (shape {tuple(out.shape)}, strides "
            f"{out.stride()}), as after expand(). Fill a clone() of it instead."
        )
    return formula


def check_storage(out: Tensor) -> None:
    """Raise if the storage is too small, as after FSDP has freed it: kernels write unchecked."""
    if out.is_contiguous():
        needed = int(out.storage_offset()) * out.itemsize + out.nbytes
    else:
        needed = (StridedRegion.of(out).last + 1) * out.itemsize
    held = out.untyped_storage().nbytes()
    if held < needed:
        raise ValueError(
            f"tensor needs {needed} bytes, but its storage was resized to {held}. "
            "Allocate it again before filling it."
        )


def check_indices(out: Tensor, start: int, steps: Sequence[int], row_starts: Tensor | None) -> None:
    """Raise if the arguments do not give each element of `out` a global index."""
    if len(steps) != out.dim():
        raise ValueError(f"steps needs an entry for each of {out.dim()} dims, but is {steps}.")
    last = start
    for size, step in zip(out.shape, steps, strict=True):
        if step < 0:
            raise ValueError(f"steps must not be negative, but is {steps}.")
        last += (size - 1) * step
    if start < 0 or last >= INDEX_LIMIT:
        raise ValueError(f"start and steps give indices {start} to {last}, outside [0, 2**63).")
    if row_starts is not None:
        found = (row_starts.dtype, tuple(row_starts.shape), row_starts.device)
        if out.dim() == 0 or found != (torch.int64, tuple(out.shape[:1]), out.device):
            raise ValueError(
                f"row_starts needs one int64 for each row of a tensor of shape {tuple(out.shape)} "
                f"on {out.device}, but has dtype, shape and device {found}."
            )


def _may_overlap(tensor: Tensor) -> bool:
    if StridedRegion.of(tensor).is_nested:
        return False
    if tensor.numel() > _MOST_OFFSETS_TO_LIST:
        return True
    offsets = np.zeros(1, np.int64)
    for stride, size in zip(tensor.stride(), tensor.shape, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return len(np.unique(offsets)) < len(offsets)
