"""Choose the form of a truncated normal and derive its scalars.

The maths is in `decimal`, at far more digits than float32 keeps. So each scalar is the exact value,
rounded, and no platform's libm has a say.
"""

import decimal
import functools
from collections.abc import Sequence
from decimal import Decimal

from shardinit.stream.coefficients import LOG_OFFSET
from shardinit.stream.distributions import TruncNormal
from shardinit.stream.formats import FLOAT32
from shardinit.stream.forms import CURVE_DEGREE, Form, Gaussian, Linear, Narrow, Slice, Tail

_CONTEXT = decimal.Context(
    prec=70, rounding=decimal.ROUND_HALF_EVEN, Emin=-9999, Emax=9999, traps=[]
)
_PI = Decimal("3.141592653589793238462643383279502884197169399375105820974944592307816")
_HALF = Decimal("0.5")

_UNREACHABLE = 9  # sigma; the mass beyond is under 1e-18, which no word can tell from 0
_LEAST_SLICE = 1 / 16  # a slice's error in the CDF grows as 1 / mass
_FLAT = 2.0**-30  # a density that changes by less than this is uniform in float32
_DEEPEST = 24  # exp(-24) is less than the least probability of a word, 2**-33
_NEGLIGIBLE = 2.0**-40  # smaller scalars become 0: subnormal operands are slow


@functools.lru_cache(maxsize=1024)  # it may take milliseconds, and serves every dtype
def truncated_form(distribution: TruncNormal) -> Form:
    """The form for `std > 0` and `a < b`."""
    with decimal.localcontext(_CONTEXT):
        mean, std = Decimal(distribution.mean), Decimal(distribution.std)
        a, b = Decimal(distribution.a), Decimal(distribution.b)
        alpha, beta, width = (a - mean) / std, (b - mean) / std, (b - a) / std
        below, above = _upper_mass(-alpha), _upper_mass(beta)
        mass = 1 - below - above
        if below == above == 0:
            return Gaussian(_single(mean), _single(std))
        if mass >= _LEAST_SLICE:
            scalars = (below, above, mass, (below - above) / 2)
            return Slice(_single(mean), _single(std), *map(_single, scalars))
        if width * (1 + min(abs(alpha), abs(beta))) < _FLAT:
            return Linear(_single(a), _single(b), _single(b - a))
        if alpha + beta >= 0:
            return _offset_form(a, std, alpha, width)
        return _offset_form(b, -std, -beta, width)


def _offset_form(bound: Decimal, scale: Decimal, alpha: Decimal, width: Decimal) -> Narrow | Tail:
    """Interpolate the distance from `bound`, which is `alpha` sigma from the mean."""
    width = min(width, 2 * _DEEPEST / ((alpha * alpha + 2 * _DEEPEST).sqrt() + alpha))
    evenly = [Decimal(k) / CURVE_DEGREE for k in range(CURVE_DEGREE + 1)]
    fractions = [s * s * (3 - 2 * s) for s in evenly]  # crowded at the ends, as Chebyshev's are
    depths = [_depth(alpha, fraction * width) for fraction in fractions]
    beyond = (-depths[-1]).exp()
    ends = _single(bound), _single(scale * width)
    if beyond >= _HALF:
        nodes = [(1 - (-depth).exp()) / (1 - beyond) - _HALF for depth in depths]
        return Narrow(*ends, _interpolate(nodes, fractions))
    nodes = [depth / depths[-1] - _HALF for depth in depths]
    gain = -Decimal(2).ln() / depths[-1]
    bias = -gain * Decimal(LOG_OFFSET) - _HALF
    mass = _single(1 - beyond)
    curve = _interpolate(nodes, fractions)
    return Tail(*ends, mass, _single(beyond), _single(gain), _single(bias), curve)


def _interpolate(nodes: Sequence[Decimal], values: Sequence[Decimal]) -> tuple[float, ...]:
    """The polynomial through the points, highest power first, by divided differences."""
    differences = list(values)
    for order in range(1, len(nodes)):
        for k in range(len(nodes) - 1, order - 1, -1):
            differences[k] = (differences[k] - differences[k - 1]) / (nodes[k] - nodes[k - order])
    curve = [differences[-1]]
    for node, difference in zip(nodes[-2::-1], differences[-2::-1], strict=True):
        pairs = zip([*curve, difference], [Decimal(0), *curve], strict=True)
        curve = [x - node * y for x, y in pairs]
    return tuple(_single(x) if abs(x) >= _NEGLIGIBLE else 0.0 for x in curve)


def _upper_mass(z: Decimal) -> Decimal:
    """The normal mass above `z`, taken as 0 or 1 for an unreachable `z`."""
    if z < 0:
        return 1 - _upper_mass(-z)
    if z >= _UNREACHABLE:
        return Decimal(0)
    return _mills_ratio(z) * (-z * z / 2).exp() / (2 * _PI).sqrt()


def _depth(alpha: Decimal, distance: Decimal) -> Decimal:
    """-ln(mass above `alpha + distance` / mass above `alpha`), with no underflow."""
    ratio = _mills_ratio(alpha + distance) / _mills_ratio(alpha)
    return distance * (alpha + distance / 2) - ratio.ln()


def _mills_ratio(z: Decimal) -> Decimal:
    """The normal mass above `z` over the density at `z`, to at least 45 digits."""
    if z >= 8:
        denominator = z
        for k in range(100, 0, -1):  # Laplace's continued fraction
            denominator = z + k / denominator
        return 1 / denominator
    series, term, odd = Decimal(0), z, 1
    while series + term != series:
        series, odd = series + term, odd + 2
        term *= z * z / odd
    return (_PI / 2).sqrt() * (z * z / 2).exp() - series


def _single(value: Decimal) -> float:
    return FLOAT32.nearest(float(value))
