"""Record the few calls that make up most constructors, with fewer trips through the dispatcher.

Each shortcut returns what the general path would, or None to leave an unusual case to that path.
`SHORTCUTS` serve the dispatch mode. `FUNCTION_SHORTCUTS` serve the function mode.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardinit.init import note_fans, take_fans
from shardinit.kernels import check_draw
from shardinit.layout import StridedRegion
from shardinit.recipe import Constant, Copy, Draw, DrawName, Load, View, direct_source
from shardinit.recording.decompositions import DRAWN_DTYPES
from shardinit.recording.histories import StorageHistories
from shardinit.sources import stacked
from shardinit.stream import Distribution, Normal, Uniform

aten = torch.ops.aten
_META = torch.device("meta")
_USUAL_OPTIONS, _INT = {"dtype", "device"}, {int}
_PLAIN, _NUMBERS = {Tensor, nn.Parameter}, {int, float}
_INIT_PARAMETERS: dict[object, tuple[str, str]] = {Uniform: ("a", "b"), Normal: ("mean", "std")}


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


def _torch_empty(histories: StorageHistories, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """Record `torch.empty` as layers call it."""
    if not args or not kwargs.keys() <= _USUAL_OPTIONS or kwargs.get("device") is not None:
        return None
    sizes = args[0] if len(args) == 1 and isinstance(args[0], (tuple, list)) else args
    dtype = kwargs.get("dtype")
    if not (dtype is None or dtype in DRAWN_DTYPES) or not _INT.issuperset(map(type, sizes)):
        return None
    tensor = torch.empty(sizes, dtype=dtype, device=_META)
    histories.start(tensor)
    return tensor


def _init_draw(
    kind: Callable[[float, float], Distribution],
    histories: StorageHistories,
    /,
    tensor: Tensor,
    generator: torch.Generator | None = None,
    **parameters: Any,
) -> Tensor | None:
    """Record `nn.init.uniform_` or `normal_`, which pass both their numbers by name."""
    first, second = (parameters.get(name) for name in _INIT_PARAMETERS[kind])
    if type(tensor) not in _PLAIN or type(first) not in _NUMBERS or type(second) not in _NUMBERS:
        return None
    return _draw(kind, histories, tensor, float(first), float(second), generator)  # type: ignore[arg-type]


def _kaiming_uniform(
    histories: StorageHistories,
    /,
    tensor: Tensor,
    a: Any,
    mode: str,
    nonlinearity: Any,
    generator: torch.Generator | None = None,
) -> Tensor | None:
    """Record the default of linear layers and convolutions, with torch's own arithmetic."""
    if (
        type(tensor) not in _PLAIN
        or mode != "fan_in"
        or len(shape := tensor.shape) < 2
        or 0 in shape
    ):
        return None
    std = nn.init.calculate_gain(nonlinearity, a) / math.sqrt(math.prod(shape[1:]))
    bound = math.sqrt(3.0) * std
    note_fans(tuple(shape), (mode,))
    return _draw(Uniform, histories, tensor, -bound, bound, generator)


def _fill_without_grad(
    histories: StorageHistories, out: Tensor, /, value: Any = 0
) -> Tensor | None:
    """Record `fill_` or `zero_` where autograd has no part in it."""
    is_plain = type(out) in _PLAIN and not torch.is_grad_enabled()
    return _fill(histories, out, value) if is_plain else None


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
    stream = StridedRegion.contiguous(out.shape)
    histories.write(out, Draw(distribution, DrawName(), stream, take_fans(stream.shape)))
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


def _stack(histories: StorageHistories, parts: list[Tensor], dim: int = 0) -> Tensor | None:
    """Record a stack of whole saved tensors as one load, whose cost ignores how many they are."""
    sources = []
    for part in parts:
        is_usual = dim == 0 and _is_usual(part) and part.numel()
        if not is_usual or (source := direct_source(histories.read(part))) is None:
            return None
        sources.append(source)
    kinds = {(s.shape, s.dtype, part.dtype) for s, part in zip(sources, parts, strict=True)}
    if len(kinds) != 1:
        return None
    source = stacked(sources)
    view = View.of(Load(source), source.shape, source.dtype)
    out = torch.empty(source.shape, dtype=parts[0].dtype, device=_META)
    histories.start(out)
    histories.write(out, view.state.step if out.dtype == view.dtype else Copy(view))
    if any(part.untyped_storage() in histories.on_cpu for part in parts):
        histories.on_cpu.add(out.untyped_storage())
    return out


def _everything(histories: StorageHistories, tensor: Tensor, index: object) -> Tensor | None:
    """Record `tensor[...]`, which loaders ask of each saved tensor."""
    return tensor[...] if index is ... and type(tensor) in _PLAIN else None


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
    aten.stack.default: _stack,
    aten.uniform_.default: functools.partial(_draw, Uniform),
    aten.normal_.default: functools.partial(_draw, Normal),
    aten.zero_.default: _fill,
    aten.fill_.Scalar: _fill,
    aten.zeros.default: functools.partial(_full, 0),
    aten.ones.default: functools.partial(_full, 1),
}
FUNCTION_SHORTCUTS: dict[object, Callable[..., Tensor | None]] = {
    torch.empty: _torch_empty,
    nn.init.uniform_: functools.partial(_init_draw, Uniform),
    nn.init.kaiming_uniform_: _kaiming_uniform,
    nn.init.normal_: functools.partial(_init_draw, Normal),
    Tensor.__getitem__: _everything,
    Tensor.fill_: _fill_without_grad,
    Tensor.zero_: _fill_without_grad,
}
