"""The place of a local tensor in a global one."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

INDEX_LIMIT = 2**63


@dataclass(frozen=True, init=False)
class Window:
    """Says that a plain tensor is the part at `offsets` of a larger tensor of `global_shape`.

    Attributes:
        global_shape: The shape of the whole tensor.
        offsets: Where the part starts along each dim. Its size is that of the plain tensor.

    Raises:
        TypeError: If either is not a sequence of integers.
        ValueError: If they differ in length or hold a negative number, `offsets` lie outside
            `global_shape`, or that has 2**63 elements or more.

    Examples:
        >>> key = shardinit.Key(0, "table")
        >>> whole = shardinit.init.normal_(torch.empty(100, 8), key=key)
        >>> window = shardinit.Window(global_shape=(100, 8), offsets=(90, 0))
        >>> part = shardinit.init.normal_(torch.empty(10, 8), key=key, window=window)
        >>> torch.equal(part, whole[90:])
        True
    """

    global_shape: tuple[int, ...]
    offsets: tuple[int, ...]

    def __init__(self, global_shape: Iterable[int], offsets: Iterable[int]) -> None:
        shape, corner = _naturals("global_shape", global_shape), _naturals("offsets", offsets)
        if len(shape) != len(corner):
            raise ValueError(
                f"The window's offsets {corner} need one entry for each dim of its "
                f"global_shape {shape}."
            )
        if any(map(operator.gt, corner, shape)):
            raise ValueError(f"The window's offsets {corner} lie outside its global_shape {shape}.")
        if math.prod(shape) >= INDEX_LIMIT:
            raise ValueError(f"The window's global_shape {shape} must have under 2**63 elements.")
        object.__setattr__(self, "global_shape", shape)
        object.__setattr__(self, "offsets", corner)

    @property
    def steps(self) -> tuple[int, ...]:
        """How far the global index moves with one step along each dim."""
        return contiguous_strides(self.global_shape)

    @property
    def start(self) -> int:
        """The flat global index of the window's first element."""
        return sum(map(operator.mul, self.offsets, self.steps))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a row-major tensor, as torch gives them."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def _naturals(argument: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        naturals = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(
            f"The window's {argument} must be a sequence of integers, not {values!r}."
        ) from None
    if naturals and min(naturals) < 0:
        raise ValueError(f"The window's {argument} must not be negative, but got {naturals}.")
    return naturals
