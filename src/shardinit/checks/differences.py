"""Compare two sets of lazy tensors key by key, a chunk at a time."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardinit.dtypes import as_bits, dtype_name
from shardinit.layout import chunks
from shardinit.sources import LazyTensor, Progress, Read, Reader

_CHUNK_NUMEL = 2**20


@dataclass(frozen=True)
class Difference:
    """How the two tensors of one key differ. The figures are None where the shapes do.

    Attributes:
        elements: How many differ: in their bits or, between two dtypes, in their values.
        not_finite: How many of those are infinite or NaN on a side. The next two leave them out.
        max_abs: The largest absolute difference.
        rms: The root of the mean squared difference, over all elements.
    """

    key: str
    shapes: list[list[int]]
    dtypes: list[str]
    elements: int | None = None
    not_finite: int | None = None
    max_abs: float | None = None
    rms: float | None = None


def comparable_bytes(first: Mapping[str, LazyTensor], second: Mapping[str, LazyTensor]) -> int:
    """Return how many bytes `differing_tensors` reads."""
    pairs = ((first[key], second[key]) for key in first.keys() & second.keys())
    return sum(a.nbytes + b.nbytes for a, b in pairs if _is_comparable(a, b))


def differing_tensors(
    first: Mapping[str, LazyTensor], second: Mapping[str, LazyTensor], progress: Progress
) -> Iterator[Difference]:
    """Yield a `Difference` for each common key whose tensors are not the same, bit for bit."""
    with Reader() as reader:
        for key in filter(second.__contains__, first):
            a, b = first[key], second[key]
            about = key, [[*a.shape], [*b.shape]], [dtype_name(a.dtype), dtype_name(b.dtype)]
            if not _is_comparable(a, b):
                yield Difference(*about)
                continue
            elements, not_finite, max_abs, rms = _figures(a, b, reader, progress)
            if elements or a.dtype != b.dtype:
                yield Difference(*about, elements, not_finite, max_abs, rms)


def _is_comparable(a: LazyTensor, b: LazyTensor) -> bool:
    return a.shape == b.shape and (a.dtype == b.dtype or not (_is_packed(a) or _is_packed(b)))


def _is_packed(tensor: LazyTensor | Tensor) -> bool:
    return tensor.dtype == torch.float4_e2m1fn_x2


def _figures(
    a: LazyTensor, b: LazyTensor, reader: Reader, progress: Progress
) -> tuple[int, int, float | None, float | None]:
    count, not_finite, largest, norm = 0, 0, 0.0, 0.0
    wide = torch.complex128 if a.dtype.is_complex or b.dtype.is_complex else torch.float64
    for chunk in chunks(a.shape, _CHUNK_NUMEL) if a.nbytes else ():
        x, y = (torch.empty(math.prod(chunk.shape), dtype=t.dtype, device="cpu") for t in (a, b))
        reads = [Read(t, out.view(chunk.shape), chunk.offsets) for t, out in ((a, x), (b, y))]
        reader.read_many(reads, progress)
        if x.dtype == y.dtype and torch.equal(x.view(torch.uint8), y.view(torch.uint8)):
            continue
        if x.dtype == y.dtype != torch.complex128:
            differs = as_bits(x) != as_bits(y)
        else:
            differs = ~torch.isclose(x.to(wide), y.to(wide), rtol=0, atol=0, equal_nan=True)
        count += int(differs.sum())
        if not _is_packed(x):
            gaps = (x.to(wide) - y.to(wide)).abs()
            not_finite += int((differs & ~gaps.isfinite()).sum())
            top = float(gaps.nan_to_num_(0, 0, 0).max())
            largest = max(largest, top)
            norm = math.hypot(norm, top and top * float((gaps / top).norm()))  # no overflow
    if _is_packed(a):
        return count, 0, None, None
    return count, not_finite, largest, norm / math.sqrt(math.prod(a.shape) or 1)
