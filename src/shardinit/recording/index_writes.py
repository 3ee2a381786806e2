"""Index writes as slice writes or elementwise steps, so that they stay local to a shard."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import INDEX_PUT_IMPL

aten = torch.ops.aten
Known = Callable[[Tensor], list[int] | None]
"""The elements of an index, or None if they depend on the seed."""

_MAX_SLICES = 256  # replay's time grows with the square of this


def _index_put(a: Mapping[str, Any], known: Known) -> bool:
    out, values = a["self"], a["values"]
    indexed = [(dim, index) for dim, index in enumerate(a["indices"]) if index is not None]
    if a["accumulate"] or len(indexed) != 1:
        return False
    dim, index = indexed[0]
    if index.dtype != torch.bool:
        return _write_slices(out, dim, index, values, known)
    if values.numel() != 1:
        return False
    mask = index.reshape(*index.shape, *[1] * (out.dim() - dim - index.dim()))
    out.copy_(torch.where(mask, values.reshape(()), out))
    return True


def _index_fill(a: Mapping[str, Any], known: Known) -> bool:
    value = a["self"].new_empty(()).fill_(a["value"])
    return _write_slices(a["self"], a["dim"], a["index"], value, known)


def _index_copy(a: Mapping[str, Any], known: Known) -> bool:
    return _write_slices(a["self"], a["dim"], a["index"], a["source"], known)


def _write_slices(out: Tensor, dim: int, index: Tensor, values: Tensor, known: Known) -> bool:
    if index.dim() != 1 or index.dtype not in (torch.int32, torch.int64) or out.dim() == 0:
        return False
    dim %= out.dim()
    size, positions = out.shape[dim], known(index)
    if positions is None or values.dim() > out.dim():
        return False
    if outside := [position for position in positions if not -size <= position < size]:
        raise IndexError(f"index {outside[0]} is out of bounds for dim {dim} with size {size}")
    runs = _runs([position % size for position in positions])
    if len(runs) > _MAX_SLICES:
        return False
    values = values.clone().expand(*out.shape[:dim], len(positions), *out.shape[dim + 1 :])
    for run, part in zip(runs, values.split([len(run) for run in runs], dim), strict=True):
        aten.slice(out, dim, run.start, run.stop, run.step).copy_(part)
    return True


def _runs(positions: Sequence[int]) -> list[range]:
    """`positions` in order, as rising arithmetic sequences."""
    runs: list[range] = []
    for position in positions:
        last = runs[-1] if runs else None
        if last and position > last[-1] and (len(last) == 1 or position - last[-1] == last.step):
            runs[-1] = range(last.start, position + 1, position - last[-1])
        else:
            runs.append(range(position, position + 1))
    return runs


INDEX_WRITES: dict[object, Callable[[Mapping[str, Any], Known], bool]] = {
    aten.index_put_: _index_put,
    INDEX_PUT_IMPL: _index_put,
    aten.index_fill_: _index_fill,
    aten.index_copy_: _index_copy,
}
"""Each entry returns False, and writes nothing, if the op needs the whole tensor."""
