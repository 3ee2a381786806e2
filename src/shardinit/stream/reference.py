"""Words to values, in NumPy. This is the definition: every kernel gives these bits.

All arithmetic is float32, rounded to nearest, and fused only where it says `fma`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardinit.stream import forms
from shardinit.stream.coefficients import BODY, LOG, TAIL, TAIL_SHIFT, TAIL_START

Words = NDArray[np.uint32]
Floats = NDArray[np.float32]


def elements(formula: forms.Formula, words: Words) -> NDArray[Any]:
    """The element that each word gives. NumPy lacks bfloat16, so that comes as its 16 bits."""
    if isinstance(formula.form, forms.Words):
        return words.view(np.int32)
    with np.errstate(all="ignore"):
        wide = values(formula.form, words).astype(np.float64)
        wide = np.where(wide < formula.low, formula.low, wide)
        wide = np.where(wide > formula.high, formula.high, wide)
        if formula.dtype == "bfloat16":
            bits = wide.astype(np.float32).view(np.uint32)
            return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
        return wide.astype(formula.dtype)


def values(form: forms.Form, words: Words) -> Floats:
    """The float32 value of each word, before it is clamped and rounded."""
    match form:
        case forms.Linear(a, b, width):
            edge = _edge(words)
            return fma(edge, width, _choose(edge > 0, a, b))
        case forms.Gaussian(mean, std):
            near = np.abs(_edge(words))
            return fma(_quantile(_centred(words), fma(-near, near, near)), std, mean)
        case forms.Slice(mean, std, below, above, mass, centre):
            lower = fma(_complement(~words), mass, below)
            upper = fma(_complement(words), mass, above)
            return fma(_quantile(fma(_centred(words), mass, centre), lower * upper), std, mean)
        case forms.Narrow(bound, span, curve):
            return fma(_horner(curve, _centred(~words if span < 0 else words)), span, bound)
        case forms.Tail(bound, span, mass, beyond, gain, bias, curve):
            further = fma(_complement(~words if span < 0 else words), mass, beyond)
            return fma(_horner(curve, fma(_log(further), gain, bias)), span, bound)
        case forms.Words():
            raise TypeError("Raw words have no float value.")


# A word stands for u = (word + 1/2) / 2**32. Each of the next three keeps all of float32's
# precision where its result is near zero.


def _edge(words: Words) -> Floats:
    """u where u < 1/2, and u - 1 elsewhere."""
    return fma(words.view(np.int32).astype(np.float32), 2.0**-32, 2.0**-33)


def _centred(words: Words) -> Floats:
    """u - 1/2."""
    return _edge(words ^ np.uint32(0x80000000))


def _complement(words: Words) -> Floats:
    """1 - u."""
    edge = _edge(words)
    return _choose(edge > 0, 1, 0) - edge


def _quantile(centred: Floats, product: Floats) -> Floats:
    """The normal quantile of p, given p - 1/2 and p * (1 - p)."""
    t = _log(product)
    ratio, rare = _horner(BODY, t), t < TAIL_START
    ratio[rare] = _horner(TAIL, t[rare] + np.float32(TAIL_SHIFT))
    return centred * ratio


def _log(y: Floats) -> Floats:
    """log2(y) + LOG_OFFSET, for a positive y that is not subnormal."""
    bits = y.view(np.int32)
    exponent = ((bits >> 23) - 127).astype(np.float32)
    mantissa = (bits & 0x007FFFFF | 0x3F800000).view(np.float32)
    return fma(_horner(LOG, mantissa), mantissa, exponent)


def _horner(coefficients: Sequence[float], x: Floats) -> Floats:
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _choose(condition: NDArray[np.bool_], yes: float, no: float) -> Floats:
    return np.where(condition, np.float32(yes), np.float32(no))


def fma(a: Floats, b: Floats | float, c: Floats | float) -> Floats:
    """a * b + c for float32 values, rounded once.

    The product is exact in float64. Rounding the sum to float64 and then to float32 could round
    twice, so an inexact sum is first moved to its odd neighbour (Boldo and Melquiond, 2008).
    """
    product = a.astype(np.float64) * b
    total = product + c
    c_part = total - product
    error = (product - (total - c_part)) + (c - c_part)  # exact: Knuth's two-sum
    bits = total.view(np.int64)
    rounded_away = error * total < 0
    odd: NDArray[np.int64] = (bits - rounded_away) | (error != 0)
    return odd.view(np.float64).astype(np.float32)
