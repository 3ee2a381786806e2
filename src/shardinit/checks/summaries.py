"""A small record of each piece, and what the records of all ranks show about a tensor."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardinit.checks import outliers
from shardinit.kernels import window_sum
from shardinit.layout import Piece
from shardinit.messages import listed
from shardinit.ranks import identify

Records = NDArray[np.void]

_INTEGERS = ("name", "rank", "place", "shape", "elements", "content", "nan", "near", "far")
RECORD = np.dtype([*((field, "i8") for field in _INTEGERS), ("farthest", "f4"), ("repeats", "?")])

# Among a thousand ranks, two pieces with fewer elements may be equal by chance.
_ENOUGH_ELEMENTS = 64


def record(name: str, rank: int, piece: Piece, bulk: outliers.Bulk | None) -> tuple[object, ...]:
    """Return one row of `RECORD`."""
    tensor, window = piece.tensor, piece.window
    counts = outliers.count(tensor, bulk)
    shape = identify(window.global_shape, tuple(tensor.shape), tensor.dtype)
    return (
        identify(name),
        rank,
        identify(shape, window.offsets),
        shape,
        tensor.numel(),
        window_sum(tensor),
        counts.nan,
        counts.near,
        counts.far,
        counts.farthest,
        _repeats(piece),
    )


def _repeats(piece: Piece) -> bool:
    """Return whether a piece is constant or tiled along a sharded dim, so equal shards are fine."""
    shape, global_shape = piece.tensor.shape, piece.window.global_shape
    if shape == global_shape:
        return False
    flat = {dim: _is_flat(piece.tensor, dim) for dim, size in enumerate(shape) if size > 1}
    return all(flat.values()) or any(flat[dim] and shape[dim] < global_shape[dim] for dim in flat)


def _is_flat(tensor: Tensor, dim: int) -> bool:
    """Return whether all slices along `dim` are equal. The first two usually settle it."""
    return all(
        window_sum(tensor.narrow(dim, 0, length)) == window_sum(tensor.narrow(dim, 1, length))
        for length in (1, tensor.shape[dim] - 1)
    )


def _nan(records: Records) -> str | None:
    if not records["nan"].any():
        return None
    return f"{_total(records, 'nan')} of {_total(records, 'elements')} values are NaN"


def _duplicate_shards(records: Records) -> str | None:
    for shape in np.unique(records["shape"]):
        alike = records[records["shape"] == shape]
        varied = _once_each(alike[~alike["repeats"]])
        contents, copies = np.unique(varied["content"], return_counts=True)
        for content in contents[copies > 1]:
            same = varied[varied["content"] == content]
            windows = len(np.unique(same["place"]))
            is_all = windows == len(np.unique(alike["place"]))
            if windows > 1 and (is_all or same["elements"][0] >= _ENOUGH_ELEMENTS):
                return f"{windows} different windows hold the same bytes, on {_ranks(same['rank'])}"
    return None


def _replica_mismatch(records: Records) -> str | None:
    _, first, place = np.unique(records["place"], return_index=True, return_inverse=True)
    originals = records[first[place]]
    differ = records["content"] != originals["content"]
    if not differ.any():
        return None
    return (
        f"the copy on {_ranks(records['rank'][differ])} differs from "
        f"that on {_ranks(originals['rank'][differ])}"
    )


def _outliers(records: Records) -> str | None:
    if not records["far"].any():
        return None
    far = _total(records, "far")
    if not outliers.stand_apart(_total(records, "near"), far):
        return None
    farthest = float(records["farthest"].max())
    reach = "infinity" if math.isinf(farthest) else f"{farthest:.3g} times its width"
    return f"{far} of {_total(records, 'elements')} values lie far outside the rest, up to {reach}"


# Each takes one tensor's records, in order of rank, and returns a finding's detail or None.
JUDGES: Mapping[str, Callable[[Records], str | None]] = {
    "nan": _nan,
    "duplicate_shards": _duplicate_shards,
    "replica_mismatch": _replica_mismatch,
    "outliers": _outliers,
}


def _once_each(records: Records) -> Records:
    """Return `records` without the replicas that agree with an earlier one."""
    _, first = np.unique(records["place"] ^ records["content"], return_index=True)
    return records[np.sort(first)]


def _total(records: Records, field: str) -> int:
    """Return the sum over windows, each taken from its worst replica."""
    places, place = np.unique(records["place"], return_inverse=True)
    worst = np.zeros(len(places), np.int64)
    np.maximum.at(worst, place, records[field])
    return int(worst.sum())


def _ranks(ranks: Iterable[int]) -> str:
    distinct = sorted(set(map(int, ranks)))
    shown = listed(map(str, distinct))
    return f"ranks {shown}" if distinct[1:] else f"rank {shown}"
