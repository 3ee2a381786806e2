"""NaNs, and values far outside the rest of a random-looking tensor.

The rest is judged from elements at fixed global indices, so the layout does not change the verdict.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardinit.checks.meshes import Numbers
from shardinit.kernels import GAMMA, chunk_numel
from shardinit.layout import Layout, chunks

_SAMPLE = 256
_TRIM = 8  # Left out at each end of the sample: the bulk of a normal is 3.7 sigma wide.
_FRACTIONS = (np.arange(1, _SAMPLE + 1, dtype=np.uint64) * np.uint64(GAMMA) >> 11) * 2.0**-53
_MIN_DISTINCT = 10  # bfloat16 has only about 15 values within 2 sigma of N(1, 0.02).
_MAX_WIDTH_IN_IQRS = 4  # Uniform 1.9, normal 2.8, log-normal 4.4, Cauchy 10.
_NEAR_WIDTHS, _FAR_WIDTHS = 2, 4  # 7.4 and 15 sigma.


@dataclass(frozen=True)
class Bulk:
    """The median of a tensor's values, and the width of the range that holds 94% of them."""

    centre: float
    width: float


@dataclass(frozen=True)
class Counts:
    nan: int = 0
    near: int = 0  # Past the bulk's tails, but not far.
    far: int = 0
    farthest: float = 0.0  # In widths from the centre.


def is_sampled(tensor: Tensor, layout: Layout) -> bool:
    return _is_real(tensor.dtype) and math.prod(layout.global_shape) >= _SAMPLE


def local_sample(layout: Layout) -> Numbers:
    """Return the sample's bits, with zeros for other ranks' elements, so ranks can add them."""
    sample = np.zeros(_SAMPLE, np.float32)
    indices = (_FRACTIONS * math.prod(layout.global_shape)).astype(np.int64)
    positions = np.stack(np.unravel_index(indices, layout.global_shape), axis=1)
    for piece in layout.pieces if layout.is_first_replica else ():
        local = positions - piece.window.offsets
        here = ((local >= 0) & (local < piece.tensor.shape)).all(axis=1)
        if here.any() and not piece.tensor.is_meta:
            index = torch.from_numpy(local[here]).to(piece.tensor.device).unbind(1)
            sample[here] = piece.tensor[index].float().cpu().numpy()
    return sample.view(np.int64)


def bulk_of(sample: Numbers) -> Bulk | None:
    """Return the bulk of the sample, or None if it does not look like a draw with light tails."""
    values = np.sort(sample.view(np.float32))[_TRIM:-_TRIM].astype(np.float64)
    if not np.isfinite(values).all() or len(np.unique(values)) < _MIN_DISTINCT:
        return None
    middle, width = len(values) // 2, float(values[-1] - values[0])
    interquartile = values[middle + _SAMPLE // 4] - values[middle - _SAMPLE // 4]
    return (
        Bulk(float(values[middle]), width) if width <= _MAX_WIDTH_IN_IQRS * interquartile else None
    )


def count(tensor: Tensor, bulk: Bulk | None) -> Counts:
    """Count a plain tensor's odd values. A chunk with none costs one pass.

    The host waits for the device once, and twice more if there is anything to count.
    """
    if tensor.is_complex():
        return count(torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor), None)
    if not (_is_real(tensor.dtype) and tensor.numel()):
        return Counts()
    dtype = torch.float64 if tensor.itemsize == 8 else torch.float32
    odd = _odd_chunks(tensor, dtype, bulk)
    if not odd.any():
        return Counts()
    totals = torch.zeros(3, dtype=torch.int64, device=tensor.device)
    farthest = torch.zeros((), dtype=dtype, device=tensor.device)
    for chunk in itertools.compress(chunks(tensor.shape, chunk_numel(tensor)), odd):
        values = tensor[chunk.slices].to(dtype)
        totals[0] += values.isnan().sum()
        if bulk:
            widths = (values - bulk.centre).abs_().div_(bulk.width).nan_to_num_(0, math.inf)
            totals[1:] += torch.stack([(widths > w).sum() for w in (_NEAR_WIDTHS, _FAR_WIDTHS)])
            farthest = farthest.maximum(widths.max())
    nan, past_the_tails, far = totals.tolist()
    return Counts(nan, past_the_tails - far, far, float(farthest) if far else 0.0)


def _odd_chunks(tensor: Tensor, dtype: torch.dtype, bulk: Bulk | None) -> NDArray[np.bool_]:
    """Return whether each chunk holds a NaN or a value past the bulk's tails."""
    parts = functools.partial(chunks, tensor.shape, chunk_numel(tensor))
    ends = torch.zeros(sum(1 for _ in parts()), 2, dtype=dtype, device=tensor.device)
    for number, chunk in enumerate(parts()):
        torch.aminmax(tensor[chunk.slices].detach().to(dtype), out=ends[number].unbind())
    centre, reach = (bulk.centre, _NEAR_WIDTHS * bulk.width) if bulk else (0.0, math.inf)
    is_within = (ends.cpu().double() - centre).abs() <= reach  # never true of a NaN
    odd: NDArray[np.bool_] = ~is_within.all(dim=1).numpy()
    return odd


def stand_apart(near: int, far: int) -> bool:
    """Return whether a gap sets the far values apart. A heavy tail has more near ones than far."""
    return far > 4 * near


def _is_real(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2
