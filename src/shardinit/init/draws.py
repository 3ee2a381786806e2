"""The initialisers that are one draw.

Each is one pass over the local shard. With `key=`, none makes a collective or a host sync.
"""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Generator, Tensor

from shardinit.init.filling import check_pieces, draw_piece_, number, overwriting, scale
from shardinit.init.keys import choose_key
from shardinit.layout import Layout, Piece
from shardinit.stream import (
    Bits,
    Distribution,
    Key,
    Normal,
    TruncNormal,
    Uniform,
    Window,
    check_key,
)


def uniform_(
    tensor: Tensor,
    a: float = 0.0,
    b: float = 1.0,
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill `tensor` uniformly, strictly between `a` and `b`."""
    with overwriting(tensor, key, window) as layout:
        _draw_(layout, tensor.dtype, Uniform(a, b), key, generator)
    return tensor


def normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill `tensor` from the normal distribution."""
    with overwriting(tensor, key, window) as layout:
        _draw_(layout, tensor.dtype, Normal(mean, std), key, generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill `tensor` from the normal distribution cut to `[a, b]`, which are values, not sigmas."""
    with overwriting(tensor, key, window) as layout:
        _draw_(layout, tensor.dtype, TruncNormal(mean, std, a, b), key, generator)
    return tensor


def xavier_uniform_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill `tensor` uniformly, with Glorot's variance for its global shape."""
    with overwriting(tensor, key, window) as layout:
        bound = math.sqrt(3.0) * _xavier_std(layout.global_shape, gain)
        _draw_(layout, tensor.dtype, Uniform(-bound, bound), key, generator)
    return tensor


def xavier_normal_(
    tensor: Tensor,
    gain: float = 1.0,
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill `tensor` normally, with Glorot's variance for its global shape."""
    with overwriting(tensor, key, window) as layout:
        std = _xavier_std(layout.global_shape, gain)
        _draw_(layout, tensor.dtype, Normal(0.0, std), key, generator)
    return tensor


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill `tensor` uniformly, with He's variance for its global shape."""
    with overwriting(tensor, key, window) as layout:
        bound = math.sqrt(3.0) * _kaiming_std(layout.global_shape, a, mode, nonlinearity)
        _draw_(layout, tensor.dtype, Uniform(-bound, bound), key, generator)
    return tensor


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill `tensor` normally, with He's variance for its global shape."""
    with overwriting(tensor, key, window) as layout:
        std = _kaiming_std(layout.global_shape, a, mode, nonlinearity)
        _draw_(layout, tensor.dtype, Normal(0.0, std), key, generator)
    return tensor


def bits_(tensor: Tensor, *, key: Key, window: Window | None = None) -> Tensor:
    """Fill an int32 `tensor` with the raw Philox words of `key`."""
    check_key(key)
    with overwriting(tensor, key, window) as layout:
        _draw_(layout, tensor.dtype, Bits(), key, None)
    return tensor


def _draw_(
    layout: Layout,
    dtype: torch.dtype,
    distribution: Distribution,
    key: Key | None,
    generator: Generator | None,
) -> None:
    if dtype.is_complex and isinstance(distribution, Uniform | Normal):
        layout, dtype = replace(layout, pieces=tuple(map(_as_real, layout.pieces))), dtype.to_real()
        if isinstance(distribution, Normal):  # the two parts share the variance
            distribution = Normal(distribution.mean, distribution.std / math.sqrt(2.0))
    check_pieces(layout, dtype, distribution)
    key = choose_key(key, generator, layout)
    for piece in layout.pieces:
        draw_piece_(piece, distribution, key)


def _as_real(piece: Piece) -> Piece:
    window = Window((*piece.window.global_shape, 2), (*piece.window.offsets, 0))
    return Piece(torch.view_as_real(piece.tensor), window)


def _fans(global_shape: tuple[int, ...]) -> dict[str, int]:
    if len(global_shape) < 2:
        raise ValueError(
            f"tensor needs at least 2 dims to have fans, but its shape is {tuple(global_shape)}."
        )
    outputs, inputs, *kernel = global_shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


# Both follow torch's order of operations, so that a recorded `torch.nn.init` call gives the same
# bits. A fan is 0 only for a tensor with no elements.
def _xavier_std(global_shape: tuple[int, ...], gain: float) -> float:
    return scale("gain", gain) * math.sqrt(2.0 / max(sum(_fans(global_shape).values()), 1))


def _kaiming_std(global_shape: tuple[int, ...], a: float, mode: str, nonlinearity: str) -> float:
    # Unlike for Xavier's, torch accepts a vector with no elements.
    fan = _fans((0, 0) if global_shape == (0,) else global_shape).get(str(mode).lower())
    if fan is None:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    slope = None if a is None else number("a", a)
    if slope is not None and not math.isfinite(slope):
        raise ValueError(f"a must be finite, but is {slope}.")
    return torch.nn.init.calculate_gain(cast(Any, nonlinearity), slope) / math.sqrt(max(fan, 1))
