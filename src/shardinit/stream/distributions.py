"""What can be drawn."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Bits:
    """The raw Philox words, as int32."""


@dataclass(frozen=True)
class Uniform:
    """Uniform on the open interval from `a` to `b`."""

    a: float
    b: float

    def __post_init__(self) -> None:
        _store_floats(self, finite=("a", "b"))
        _check_bounds(self.a, self.b)


@dataclass(frozen=True)
class Normal:
    mean: float
    std: float

    def __post_init__(self) -> None:
        _store_floats(self, finite=("mean", "std"))
        _check_std(self.std)


@dataclass(frozen=True)
class TruncNormal:
    """A normal, given that it lies in [a, b]. The bounds are values, and may be infinite."""

    mean: float
    std: float
    a: float
    b: float

    def __post_init__(self) -> None:
        _store_floats(self, finite=("mean", "std"))
        _check_std(self.std)
        _check_bounds(self.a, self.b)


Distribution = Bits | Uniform | Normal | TruncNormal


def _store_floats(distribution: Distribution, finite: tuple[str, ...]) -> None:
    for argument in distribution.__match_args__:
        given = getattr(distribution, argument)
        if not hasattr(given, "__float__"):
            raise TypeError(f"{argument} must be a number, not {given!r}.")
        value = float(given) + 0.0  # -0.0 equals 0.0, so it must give the same draw
        if math.isnan(value):
            raise ValueError(f"{argument} must be a number, not nan.")
        if argument in finite and math.isinf(value):
            raise ValueError(f"{argument} must be finite, not {value}.")
        object.__setattr__(distribution, argument, value)


def _check_std(std: float) -> None:
    if std < 0:
        raise ValueError(f"std must be at least 0, not {std}.")


def _check_bounds(a: float, b: float) -> None:
    if a > b:
        raise ValueError(f"a must be at most b, but a={a} and b={b}.")
    if a == b and math.isinf(a):
        raise ValueError(f"a and b are both {a}, so no finite value lies between them.")
