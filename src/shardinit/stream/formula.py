"""From a distribution and a dtype to the formula that the kernels compute."""

import functools
import math

from shardinit.stream.distributions import Bits, Distribution, Normal, TruncNormal, Uniform
from shardinit.stream.formats import FLOAT32, FLOAT64, FORMATS, Format
from shardinit.stream.forms import (
    Form,
    Formula,
    Gaussian,
    Linear,
    Narrow,
    Slice,
    Tail,
    Words,
    scalars_of,
)
from shardinit.stream.truncation import truncated_form

_REACH = 6.8  # sigma; no word gives a `Gaussian` or `Slice` value further from the mean


@functools.lru_cache(maxsize=4096)
def formula_of(distribution: Distribution, dtype: str) -> Formula:
    """Raises TypeError for a dtype that cannot hold the draw, and ValueError if it overflows."""
    if isinstance(distribution, Bits):
        if dtype != "int32":
            raise TypeError(f"tensor must have dtype int32 to hold raw words, not {dtype}.")
        return Formula(Words(), dtype, -math.inf, math.inf)
    if dtype not in FORMATS:
        raise TypeError(
            f"tensor has dtype {dtype}, but {distribution} needs a floating-point dtype: "
            f"{', '.join(FORMATS)}. Draw in one of those, then convert."
        )
    formula = _formula(distribution, dtype)
    if not all(map(math.isfinite, scalars_of(formula.form))):
        raise ValueError(
            f"{distribution} overflows float32, in which every draw is computed. "
            "Use smaller parameters."
        )
    if not _fits(formula):
        raise ValueError(
            f"{distribution} can give values that overflow {dtype}. Use smaller parameters."
        )
    return formula


def _formula(distribution: Uniform | Normal | TruncNormal, dtype: str) -> Formula:
    format, single = FORMATS[dtype], FLOAT32.nearest
    match distribution:
        case Uniform(a, b):
            linear = Linear(single(a), single(b), single(b - a))
            return Formula(linear, dtype, *_open_bounds(a, b, format))
        case Normal(mean, 0):
            return _formula(Uniform(mean, mean), dtype)
        case Normal(mean, std):
            return Formula(Gaussian(single(mean), single(std)), dtype, -math.inf, math.inf)
        case TruncNormal(mean, std, a, b) if std == 0 or a == b:
            constant = _clamp(mean, a, b)
            return _formula(Uniform(constant, constant), dtype)
        case TruncNormal(a=a, b=b):
            form, (low, high) = truncated_form(distribution), _closed_bounds(a, b, format)
            if isinstance(form, Gaussian) and all(
                low <= single(x) <= high for x in _extremes(form)
            ):
                low, high = -math.inf, math.inf  # no word reaches a bound, so spare the clamp
            return Formula(form, dtype, low, high)


def _open_bounds(a: float, b: float, format: Format) -> tuple[float, float]:
    """The outermost values strictly inside (a, b), or the rounded bounds if there is none."""
    if math.isinf(format.nearest(a)) or math.isinf(format.nearest(b)):
        return format.nearest(a), format.nearest(b)
    # Float64 takes float32's bounds where it can, so that the two hold the same values.
    for candidate in (FLOAT32, FLOAT64) if format is FLOAT64 else (format,):
        low, high = candidate.above(a), candidate.below(b)
        if low <= high:
            return low, high
    return format.nearest(a), format.nearest(b)


def _closed_bounds(a: float, b: float, format: Format) -> tuple[float, float]:
    if format is FLOAT64:
        return _clamp(FLOAT32.nearest(a), a, b), _clamp(FLOAT32.nearest(b), a, b)
    return format.nearest(a), format.nearest(b)


def _fits(formula: Formula) -> bool:
    format = FORMATS[formula.dtype]
    ends = [_clamp(end, formula.low, formula.high) for end in _extremes(formula.form)]
    return all(math.isfinite(format.nearest(FLOAT32.nearest(end))) for end in ends)


def _extremes(form: Form) -> tuple[float, ...]:
    match form:
        case Linear(a, b):
            return a, b
        case Gaussian(mean, std) | Slice(mean, std):
            return mean - _REACH * std, mean + _REACH * std
        case Narrow(bound, span) | Tail(bound, span):
            return bound, bound + 1.001 * span
        case Words():
            return ()


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)
