# mypy: ignore-errors
# Triton reads annotations as its own types, so this file cannot carry Python's.
"""The Triton kernel: stream/reference.py, operation for operation.

It must be compiled with `enable_fp_fusion=False`. Form, dtype and addresses are plain integer
arguments, so there is one binary: the one that the check on first use has run.
"""

import inspect

import triton
import triton.language as tl

from shardinit.kernels.gpu import geometry
from shardinit.stream import coefficients, forms, philox

BLOCKS = tl.constexpr(geometry.BLOCKS)
ROUNDS = tl.constexpr(philox.ROUNDS)
MULTIPLIER_0, MULTIPLIER_1 = map(tl.constexpr, philox.MULTIPLIERS)
INCREMENT_0, INCREMENT_1 = map(tl.constexpr, philox.KEY_INCREMENTS)
WORDS, LINEAR, GAUSSIAN, SLICE, NARROW, TAIL_FORM = map(tl.constexpr, range(len(forms.FORMS)))
INT32, FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = map(tl.constexpr, range(len(forms.DTYPES)))
CURVE_TERMS = tl.constexpr(forms.CURVE_DEGREE + 1)
LOG, LOG_TERMS = tl.constexpr(coefficients.LOG), tl.constexpr(len(coefficients.LOG))
BODY, BODY_TERMS = tl.constexpr(coefficients.BODY), tl.constexpr(len(coefficients.BODY))
TAIL, TAIL_TERMS = tl.constexpr(coefficients.TAIL), tl.constexpr(len(coefficients.TAIL))
TAIL_START = tl.constexpr(coefficients.TAIL_START)
TAIL_SHIFT = tl.constexpr(coefficients.TAIL_SHIFT)


@triton.jit
def _philox(key, block):
    c0, c1 = block.to(tl.uint32), (block >> 32).to(tl.uint32)
    c2, c3 = tl.zeros_like(c0), tl.zeros_like(c0)
    k0, k1 = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    for _ in tl.static_range(ROUNDS):
        p0, p1 = c0.to(tl.uint64) * MULTIPLIER_0, c2.to(tl.uint64) * MULTIPLIER_1
        c0, c2 = (p1 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p1.to(tl.uint32), p0.to(tl.uint32)
        k0 = tl.add(k0, INCREMENT_0, sanitize_overflow=False)
        k1 = tl.add(k1, INCREMENT_1, sanitize_overflow=False)
    return c0, c1, c2, c3


@triton.jit
def _all(like, value):
    return tl.full(like.shape, value, tl.float32)


@triton.jit
def _affine(x, scale, shift):
    return tl.fma(x, _all(x, scale), _all(x, shift))


@triton.jit
def _horner(terms, FIRST: tl.constexpr, COUNT: tl.constexpr, x):
    total = _all(x, terms[FIRST])
    for k in tl.static_range(FIRST + 1, FIRST + COUNT):
        total = tl.fma(total, x, _all(x, terms[k]))
    return total


@triton.jit
def _edge(word):
    return _affine(word.to(tl.float32), 2.0**-32, 2.0**-33)


@triton.jit
def _centred(word):
    return _edge(word ^ -(2**31))


@triton.jit
def _complement(word):
    return tl.where(word < 0, 0.0, 1.0) - _edge(word)


@triton.jit
def _log(y):
    bits = y.to(tl.int32, bitcast=True)
    mantissa = (bits & 0x007FFFFF | 0x3F800000).to(tl.float32, bitcast=True)
    exponent = ((bits >> 23) - 127).to(tl.float32)
    return tl.fma(_horner(LOG, 0, LOG_TERMS, mantissa), mantissa, exponent)


@triton.jit
def _quantile(centred, product):
    t = _log(product)
    tail = _horner(TAIL, 0, TAIL_TERMS, t + TAIL_SHIFT)
    return centred * tl.where(t < TAIL_START, tail, _horner(BODY, 0, BODY_TERMS, t))


@triton.jit
def _value(word, s, form):
    """`s` holds the form's fields in order."""
    if form == LINEAR:
        end = tl.where(word < 0, _all(word, s[1]), _all(word, s[0]))
        value = tl.fma(_edge(word), _all(word, s[2]), end)
    elif form == GAUSSIAN:
        near = tl.abs(_edge(word))
        value = _affine(_quantile(_centred(word), tl.fma(-near, near, near)), s[1], s[0])
    elif form == SLICE:
        lower = _affine(_complement(~word), s[4], s[2])
        upper = _affine(_complement(word), s[4], s[3])
        centred = _affine(_centred(word), s[4], s[5])
        value = _affine(_quantile(centred, lower * upper), s[1], s[0])
    elif form == NARROW:
        x = _centred(tl.where(_all(word, s[1]) < 0, ~word, word))
        value = _affine(_horner(s, 2, CURVE_TERMS, x), s[1], s[0])
    elif form == TAIL_FORM:
        further = _affine(_complement(tl.where(_all(word, s[1]) < 0, ~word, word)), s[2], s[3])
        x = _affine(_log(further), s[4], s[5])
        value = _affine(_horner(s, 6, CURVE_TERMS, x), s[1], s[0])
    else:
        value = word.to(tl.float32, bitcast=True)
    return value


@triton.jit
def _clamp(value, low_bits, high_bits):
    low = tl.cast(low_bits, tl.int64).to(tl.float64, bitcast=True).to(value.dtype)
    high = tl.cast(high_bits, tl.int64).to(tl.float64, bitcast=True).to(value.dtype)
    value = tl.where(value < low, low, value)
    return tl.where(value > high, high, value)


@triton.jit
def _store(address, quads, place):
    """`quads` has a row of four elements for each block."""
    offsets, column, in_rows, columns, column_stride, aligned = place
    out = tl.cast(address, tl.int64).to(tl.pointer_type(quads.dtype))
    if aligned != 0:
        QUAD_BYTES: tl.constexpr = quads.dtype.primitive_bitwidth // 2
        pointers = (out + (offsets + column))[:, None] + tl.arange(0, 4)[None, :]
        pointers = tl.multiple_of(pointers, [1, QUAD_BYTES])
        tl.store(pointers, quads, mask=(in_rows & (column < columns))[:, None])
    else:
        even, odd = tl.split(quads.reshape(BLOCKS, 2, 2))
        e0, e2 = tl.split(even)
        e1, e3 = tl.split(odd)
        elements = (e0, e1, e2, e3)
        for k in tl.static_range(4):
            inside = in_rows & (column + k >= 0) & (column + k < columns)
            tl.store(out + (offsets + (column + k) * column_stride), elements[k], mask=inside)


@triton.jit
def _round_and_store(address, value, dtype, clamps, low_bits, high_bits, place):
    if dtype == FLOAT64:
        _store(address, _clamp(value.to(tl.float64), low_bits, high_bits), place)
    else:
        if clamps != 0:
            value = _clamp(value, low_bits, high_bits)
        bits = value.to(tl.uint32, bitcast=True)
        if dtype == BFLOAT16:  # by hand, since Triton's interpreter truncates
            _store(address, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16), place)
        elif dtype == FLOAT16:
            _store(address, value.to(tl.float16), place)
        else:
            _store(address, bits, place)


def _unspecialised(function):
    names = list(inspect.signature(function).parameters)
    return triton.jit(function, do_not_specialize=names)


@_unspecialised
def draw(
    out: tl.int64,
    row_starts: tl.int64,
    form: tl.int32,
    dtype: tl.int32,
    scalars,
    clamps: tl.int32,
    low_bits: tl.int64,
    high_bits: tl.int64,
    key: tl.uint64,
    start: tl.int64,
    columns: tl.int64,
    column_stride: tl.int64,
    rows: tl.int64,
    row_stride: tl.int64,
    row_step: tl.int64,
    size_0: tl.int32,
    stride_0: tl.int64,
    step_0: tl.int64,
    size_1: tl.int32,
    stride_1: tl.int64,
    step_1: tl.int64,
    stride_2: tl.int64,
    step_2: tl.int64,
    shift: tl.int32,
    across: tl.int32,
    down: tl.int32,
    aligned: tl.int32,
):
    """The arguments from `columns` on are the fields of a `Geometry`."""
    program, lane = tl.program_id(0), tl.arange(0, BLOCKS)
    first_block = (program % across).to(tl.int64) << shift
    program //= across
    row = (program % down).to(tl.int64) * (BLOCKS >> shift) + (lane >> shift)
    program //= down

    offset, index = tl.cast(0, tl.int64), tl.cast(start, tl.int64)
    if program > 0:
        i0, i1, i2 = program % size_0, program // size_0 % size_1, program // size_0 // size_1
        offset += i0.to(tl.int64) * stride_0 + i1.to(tl.int64) * stride_1
        offset += i2.to(tl.int64) * stride_2
        index += i0.to(tl.int64) * step_0 + i1.to(tl.int64) * step_1 + i2.to(tl.int64) * step_2
    offsets, indices = offset + row * row_stride, index + row * row_step
    if row_starts != 0:
        starts = tl.cast(row_starts, tl.int64).to(tl.pointer_type(tl.int64))
        indices += tl.load(starts + row, mask=row < rows, other=0)

    block = first_block + (lane & ((1 << shift) - 1))
    counter = (indices.to(tl.uint64) >> 2) + block.to(tl.uint64)
    w0, w1, w2, w3 = _philox(tl.cast(key, tl.uint64), counter)
    words = tl.join(tl.join(w0, w2), tl.join(w1, w3)).reshape(BLOCKS, 4)
    value = _value(words.to(tl.int32, bitcast=True), scalars, form)
    place = (offsets, 4 * block - (indices & 3), row < rows, columns, column_stride, aligned)
    _round_and_store(out, value, dtype, clamps, low_bits, high_bits, place)
