"""docs/reference/stream.md in plain Python: exact fractions and mpmath, and no shardinit."""

import functools
import hashlib
import math
import re
from fractions import Fraction
from pathlib import Path

import mpmath

TEXT = (Path(__file__).parents[2] / "docs/reference/stream.md").read_text()
MASK = 2**32 - 1
FORMATS = {
    "float64": (53, -1074),
    "float32": (24, -149),
    "bfloat16": (8, -133),
    "float16": (11, -24),
}

mp = mpmath.mp.clone()
mp.dps = 90


def key_of(seed, name):
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def word(key, i):
    (c1, c0), c2, c3 = divmod(i // 4, 2**32), 0, 0
    k1, k0 = divmod(key, 2**32)
    for _ in range(10):
        p, q = 0xD2511F53 * c0, 0xCD9E8D57 * c2
        c0, c1, c2, c3 = q >> 32 ^ c1 ^ k0, q & MASK, p >> 32 ^ c3 ^ k1, p & MASK
        k0, k1 = k0 + 0x9E3779B9 & MASK, k1 + 0xBB67AE85 & MASK
    return (c0, c1, c2, c3)[i % 4]


def rounded(x, dtype="float32", to_integer=round):
    if math.isinf(x):
        return x
    if to_integer is round and dtype in ("bfloat16", "float16"):
        x = rounded(x)
    digits, least = FORMATS[dtype]
    ulp = Fraction(2) ** max(math.frexp(x)[1] - digits, least)
    return float(to_integer(Fraction(x) / ulp) * ulp)


def fma(x, y, z):
    return rounded(Fraction(x) * Fraction(y) + Fraction(z))


def scalars(*exact):
    return [rounded(float(x)) for x in exact]


def constant(name):
    return scalars(*re.search(rf"^{name} += ([-+.e\d\s]+)", TEXT, re.MULTILINE)[1].split())


(LOG_OFFSET,), LOG, BODY, TAIL = map(constant, ["LOG_OFFSET", "LOG", "BODY", "TAIL"])


def horner(coefficients, x):
    return functools.reduce(lambda total, c: fma(total, x, c), coefficients)


def edge(w):
    return fma(rounded(w - (w >> 31 << 32)), 2**-32, 2**-33)


def centred(w):
    return edge(w ^ 0x80000000)


def rest(w):
    return rounded((w < 2**31) - edge(w))


def log(y):
    half, e = math.frexp(y)
    return fma(horner(LOG, 2 * half), 2 * half, e - 1)


def quantile(c, y):
    t = log(y)
    return rounded(c * (horner(TAIL, rounded(t + 21)) if t < -9 else horner(BODY, t)))


def linear(a, b):
    a, b, width = scalars(a, b, b - a)
    return lambda w: fma(edge(w), width, a if w < 2**31 else b)


def gaussian(mean, std):
    def form(w):
        n = abs(edge(w))
        return fma(quantile(centred(w), fma(-n, n, n)), *scalars(std, mean))

    return form


def part(mean, std, below, above, mass, centre):
    def form(w):
        y = rounded(fma(rest(w ^ MASK), mass, below) * fma(rest(w), mass, above))
        return fma(quantile(fma(centred(w), mass, centre), y), std, mean)

    return form


def upper(z):
    return mp.erfc(z / mp.sqrt(2)) / 2


def curve(bound, scale, z, d):
    d = min(d, mp.sqrt(z**2 + 48) - z)
    f = [s**2 * (3 - 2 * s) for s in mp.linspace(0, 1, 13)]
    depths = [mp.log(upper(z) / upper(z + fraction * d)) for fraction in f]
    beyond, gain = mp.exp(-depths[12]), -mp.log(2) / depths[12]
    narrow = beyond >= 0.5
    xs = [((1 - mp.exp(-x)) / (1 - beyond) if narrow else x / depths[12]) - 0.5 for x in depths]
    solution = mp.lu_solve([[x**power for power in range(12, -1, -1)] for x in xs], f)
    coefficients = scalars(*(c if abs(c) >= 2**-40 else 0 for c in solution))
    bound, span, mass, beyond, gain, bias = scalars(
        bound, scale * d, 1 - beyond, beyond, gain, -gain * LOG_OFFSET - 0.5
    )

    def form(w):
        v = w ^ MASK if span < 0 else w
        x = centred(v) if narrow else fma(log(fma(rest(v), mass, beyond)), gain, bias)
        return fma(horner(coefficients, x), span, bound)

    return form


@functools.cache
def truncated(*parameters):
    mean, std, a, b = map(mp.mpf, parameters)
    alpha, beta, d = (a - mean) / std, (b - mean) / std, (b - a) / std
    below, above = (upper(z) if abs(z) < 9 else mp.mpf(z < 0) for z in (-alpha, beta))
    mass = 1 - below - above
    if below == above == 0:
        return gaussian(mean, std)
    if mass >= 1 / 16:
        return part(*scalars(mean, std, below, above, mass, (below - above) / 2))
    if d * (1 + min(abs(alpha), abs(beta))) < 2**-30:
        return linear(a, b)
    return curve(a, std, alpha, d) if alpha + beta >= 0 else curve(b, -std, -beta, d)


def clamp(x, low, high):
    return min(max(x, low), high)


def uniform(w, dtype, a, b):
    low, high = rounded(a, dtype), rounded(b, dtype)
    for kind in (dtype, "float32") if dtype == "float64" else (dtype,):
        least = rounded(math.nextafter(a, math.inf), kind, math.ceil)
        greatest = rounded(math.nextafter(b, -math.inf), kind, math.floor)
        if least <= greatest:
            low, high = least, greatest
    return rounded(clamp(linear(a, b)(w), low, high), dtype)


def normal(w, dtype, mean, std):
    return rounded(gaussian(mean, std)(w), dtype) if std else uniform(w, dtype, mean, mean)


def trunc_normal(w, dtype, mean, std, a, b):
    if std == 0 or a == b:
        return uniform(w, dtype, clamp(mean, a, b), clamp(mean, a, b))
    ends = [clamp(rounded(x), a, b) if dtype == "float64" else rounded(x, dtype) for x in (a, b)]
    return rounded(clamp(truncated(mean, std, a, b)(w), *ends), dtype)


DRAWS = {"Uniform": uniform, "Normal": normal, "TruncNormal": trunc_normal}
