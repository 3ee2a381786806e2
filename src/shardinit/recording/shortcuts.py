"""The few ops that make up most constructors, noted without a second trip through the dispatcher.

Each gives what the general path would, or None to leave an unusual case to it.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import no_python_dispatch
from shardinit.kernels import check_draw
from shardinit.layout import StridedRegion
from shardinit.recipe import Constant, Draw, DrawName
from shardinit.recording.decompositions import DRAWN_DTYPES
from shardinit.recording.histories import StorageHistories
from shardinit.stream import Distribution, Normal, Uniform

aten = torch.ops.aten
_META = torch.device("meta")
_USUAL_OPTIONS, _INT = {"dtype", "device"}, {int}
_contiguous = functools.lru_cache(maxsize=4096)(StridedRegion.contiguous)


def _empty(
    histories: StorageHistories,
    size: list[int],
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    memory_format: torch.memory_format | None = None,
    **placement: Any,
) -> Tensor | None:
    if layout not in (None, torch.strided) or not (dtype is None or dtype.is_floating_point):
        return None
    tensor = torch.empty(size, dtype=dtype, device=_META, memory_format=memory_format)
    histories.start(tensor)
    return tensor


def empty_undispatched(
    histories: StorageHistories, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor | None:
    """`torch.empty` as layers call it, straight from the function mode."""
    if not args or not kwargs.keys() <= _USUAL_OPTIONS or kwargs.get("device") is not None:
        return None
    sizes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    dtype = kwargs.get("dtype")
    if not (dtype is None or dtype in DRAWN_DTYPES) or not _INT.issuperset(map(type, sizes)):
        return None
    with no_python_dispatch():
        tensor = torch.empty(sizes, dtype=dtype, device=_META)
    histories.start(tensor)
    return tensor


def _draw(
    kind: Callable[[float, float], Distribution],
    histories: StorageHistories,
    out: Tensor,
    first: float = 0.0,
    second: float = 1.0,
    generator: torch.Generator | None = None,
) -> Tensor | None:
    if generator is not None or histories.seeds.generators.follows_default() or not _is_usual(out):
        return None
    distribution = _checked(kind, first, second, out.dtype)
    histories.has_drawn = True
    histories.note_unseeded_draw()
    histories.write(out, Draw(distribution, DrawName(), _contiguous(out.shape)))
    return out


def _fill(histories: StorageHistories, out: Tensor, value: object = 0) -> Tensor | None:
    """Only with 0 or 1. Other values may overflow, which the general path checks."""
    if not (isinstance(value, int | float) and value in (0, 1) and _is_usual(out)):
        return None
    histories.write(out, Constant(value))
    return out


def _full(
    value: int, histories: StorageHistories, size: list[int], **options: Any
) -> Tensor | None:
    out = _empty(histories, size, **options)
    return None if out is None else _fill(histories, out, value)


def _is_usual(out: Tensor) -> bool:
    is_dense = out.is_meta and out.layout is torch.strided and out.is_contiguous()
    return is_dense and out.dtype in DRAWN_DTYPES and not out.is_neg()


@functools.lru_cache(maxsize=4096)
def _checked(
    kind: Callable[[float, float], Distribution], first: float, second: float, dtype: torch.dtype
) -> Distribution:
    distribution = kind(first, second)
    check_draw(torch.empty(0, dtype=dtype, device=_META), distribution)
    return distribution


SHORTCUTS: dict[object, Callable[..., Tensor | None]] = {
    aten.empty.memory_format: _empty,
    aten.detach.default: lambda histories, tensor: tensor.detach(),
    aten.uniform_.default: functools.partial(_draw, Uniform),
    aten.normal_.default: functools.partial(_draw, Normal),
    aten.zero_.default: _fill,
    aten.fill_.Scalar: _fill,
    aten.zeros.default: functools.partial(_full, 0),
    aten.ones.default: functools.partial(_full, 1),
}
