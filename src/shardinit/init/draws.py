"""The initialisers that are one draw.

Each is one pass over the local shard. With `key=`, none makes a collective or a host sync.
"""

import math
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Generator, Tensor

from shardinit.init.fans import fans, note_fans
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
    """Fill `tensor` uniformly, strictly between `a` and `b`.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        a: The lower bound.
        b: The upper bound. If it equals `a`, that value is the fill.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `a > b`, a bound is not finite or overflows the dtype, `window` does not fit,
            or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.uniform_(torch.empty(64, 64), -1, 1, key=key)
        >>> weight.abs().max().item() < 1
        True
    """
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
    """Fill `tensor` from the normal distribution.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        mean: The mean.
        std: The standard deviation.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `std` is negative, `mean` or `std` is not finite, values would overflow the
            dtype, `window` does not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.normal_(torch.empty(64, 64), std=0.02, key=key)
        >>> round(weight.std().item(), 2)
        0.02
    """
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
    """Fill `tensor` from the normal distribution, cut to `[a, b]`.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        mean: The mean before the cut.
        std: The standard deviation before the cut.
        a: The lower bound: a value, not a number of sigmas. It may be infinite.
        b: The upper bound, likewise.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `a > b`, `std` is negative, `mean` or `std` is not finite, values would
            overflow the dtype, `window` does not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.trunc_normal_(torch.empty(64, 64), a=-0.5, b=0.5, key=key)
        >>> weight.abs().max().item() <= 0.5
        True
    """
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
    """Fill `tensor` uniformly, with variance `2 * gain**2 / (fan_in + fan_out)` (Glorot).

    The fans come from the global shape.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        gain: A factor on the values, as from `calculate_gain`.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `tensor` has under 2 dims, `gain` is negative or not finite, `window` does
            not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.xavier_uniform_(torch.empty(100, 100), key=key)
        >>> round(weight.std().item(), 2)
        0.1
    """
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
    """Fill `tensor` normally, with variance `2 * gain**2 / (fan_in + fan_out)` (Glorot).

    The fans come from the global shape.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        gain: A factor on the values, as from `calculate_gain`.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `tensor` has under 2 dims, `gain` is negative or not finite, `window` does
            not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.xavier_normal_(torch.empty(100, 100), key=key)
        >>> round(weight.std().item(), 2)
        0.1
    """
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
    """Fill `tensor` uniformly, with variance `gain**2 / fan` (He).

    The gain comes from `nonlinearity`, and the fan from the global shape.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        a: The negative slope, for "leaky_relu".
        mode: "fan_in" keeps the variance in forward, and "fan_out" in backward.
        nonlinearity: The function after the layer, as `calculate_gain` names it.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `tensor` has under 2 dims, `a` is not finite, `mode` or `nonlinearity` is
            unknown, `window` does not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.kaiming_uniform_(torch.empty(50, 200), key=key)
        >>> round(weight.std().item(), 2)
        0.1
    """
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
    """Fill `tensor` normally, with variance `gain**2 / fan` (He).

    The gain comes from `nonlinearity`, and the fan from the global shape.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        a: The negative slope, for "leaky_relu".
        mode: "fan_in" keeps the variance in forward, and "fan_out" in backward.
        nonlinearity: The function after the layer, as `calculate_gain` names it.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `tensor` has under 2 dims, `a` is not finite, `mode` or `nonlinearity` is
            unknown, `window` does not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.kaiming_normal_(torch.empty(50, 200), key=key)
        >>> round(weight.std().item(), 2)
        0.1
    """
    with overwriting(tensor, key, window) as layout:
        std = _kaiming_std(layout.global_shape, a, mode, nonlinearity)
        _draw_(layout, tensor.dtype, Normal(0.0, std), key, generator)
    return tensor


def bits_(tensor: Tensor, *, key: Key, window: Window | None = None) -> Tensor:
    """Fill an int32 `tensor` with the raw random words of the Philox generator.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` is not int32.
        ValueError: If `window` does not fit.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> words = shardinit.init.bits_(torch.empty(8, dtype=torch.int32), key=key)
        >>> words.unique().numel()
        8
    """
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


# Both follow torch's order of operations, so that a recorded `torch.nn.init` call gives the same
# bits. A fan is 0 only for a tensor with no elements.
def _xavier_std(global_shape: tuple[int, ...], gain: float) -> float:
    note_fans(global_shape)
    return scale("gain", gain) * math.sqrt(2.0 / max(sum(fans(global_shape).values()), 1))


def _kaiming_std(global_shape: tuple[int, ...], a: float, mode: str, nonlinearity: str) -> float:
    # Unlike for Xavier's, torch accepts a vector with no elements.
    fan = fans((0, 0) if global_shape == (0,) else global_shape).get(str(mode).lower())
    if fan is None:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    note_fans(global_shape, (str(mode).lower(),))
    slope = None if a is None else number("a", a)
    if slope is not None and not math.isfinite(slope):
        raise ValueError(f"a must be finite, but is {slope}.")
    return torch.nn.init.calculate_gain(cast(Any, nonlinearity), slope) / math.sqrt(max(fan, 1))
