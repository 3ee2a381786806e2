# mypy: ignore-errors
# Triton reads annotations as its own types, so this file cannot carry Python's.
"""The Triton kernel: stream/reference.py, operation for operation.

It must be compiled with `enable_fp_fusion=False`. Form, dtype and addresses are plain integer
arguments, so there is one binary: the one that the check on first use has run. Its compile time
follows the length of this code, so forms share what they can.
"""

import inspect
import struct

import triton
import triton.language as tl

from shardinit.stream import coefficients, forms, philox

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
TAIL_START_BITS = tl.constexpr(int.from_bytes(struct.pack(">f", coefficients.TAIL_START)))
TAIL_SHIFT = tl.constexpr(coefficients.TAIL_SHIFT)


@triton.jit
def _philox(k0, k1, block):
    """Given one 64-bit key, the compiler would widen every product, at 5 instructions a word."""
    c0, c1 = block.to(tl.uint32), (block >> 32).to(tl.uint32)
    c2 = tl.full(block.shape, 0, tl.uint32)
    c3 = c2
    for _ in range(ROUNDS):
        p0, p1 = c0.to(tl.uint64) * MULTIPLIER_0, c2.to(tl.uint64) * MULTIPLIER_1
        c0, c2 = (p1 >> 32).to(tl.uint32) ^ c1 ^ k0, (p0 >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = p1.to(tl.uint32), p0.to(tl.uint32)
        k0, k1 = k0 + INCREMENT_0, k1 + INCREMENT_1
    return c0, c1, c2, c3


@triton.jit
def _horner(terms, FIRST: tl.constexpr, COUNT: tl.constexpr, x):
    total = tl.full(x.shape, terms[FIRST], tl.float32)
    for k in tl.static_range(FIRST + 1, FIRST + COUNT):
        total = tl.fma(total, x, tl.full(x.shape, terms[k], tl.float32))
    return total


@triton.jit
def _affine(x, scale, shift):
    return tl.fma(x, tl.full(x.shape, scale, tl.float32), tl.full(x.shape, shift, tl.float32))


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
    ratio = _horner(BODY, 0, BODY_TERMS, t)
    # One element in 2,000 is below TAIL_START. The bits of a negative number rise as it falls.
    if tl.max(t.to(tl.uint32, bitcast=True)) > TAIL_START_BITS:
        ratio = tl.where(t < TAIL_START, _horner(TAIL, 0, TAIL_TERMS, t + TAIL_SHIFT), ratio)
    return centred * ratio


@triton.jit
def _value(word, s, form):
    """`s` holds the form's fields in order, except that a curve always starts at 6."""
    if (form == GAUSSIAN) | (form == SLICE):
        centred = _centred(word)
        if form == GAUSSIAN:
            near = tl.abs(_edge(word))
            product = tl.fma(-near, near, near)
        else:
            centred = _affine(centred, s[4], s[5])
            lower = _affine(_complement(~word), s[4], s[2])
            product = lower * _affine(_complement(word), s[4], s[3])
        value = _affine(_quantile(centred, product), s[1], s[0])
    elif form == LINEAR:
        end = tl.where(word < 0, tl.cast(s[1], tl.float32), tl.cast(s[0], tl.float32))
        value = tl.fma(_edge(word), tl.full(word.shape, s[2], tl.float32), end)
    elif form == WORDS:
        value = word.to(tl.float32, bitcast=True)
    else:
        mirrored = tl.where(s[1] < 0, ~word, word)
        if form == NARROW:
            x = _centred(mirrored)
        else:
            x = _affine(_log(_affine(_complement(mirrored), s[2], s[3])), s[4], s[5])
        value = _affine(_horner(s, 6, CURVE_TERMS, x), s[1], s[0])
    return value


@triton.jit
def _clamp(value, low, high):
    value = tl.where(value < low, low, value)
    return tl.where(value > high, high, value)


@triton.jit
def _store_blocks(quads, addresses, mask):
    """`quads` has a row of four elements for each lane."""
    QUAD_BYTES: tl.constexpr = quads.dtype.primitive_bitwidth // 2
    pointers = addresses.to(tl.pointer_type(quads.dtype))[:, None] + tl.arange(0, 4)[None, :]
    tl.store(tl.multiple_of(pointers, [1, QUAD_BYTES]), quads, mask=mask[:, None])


@triton.jit
def _store_each(elements, addresses, mask):
    tl.store(addresses.to(tl.pointer_type(elements.dtype)), elements, mask=mask)


@triton.jit
def _halves(value, dtype):
    if dtype == BFLOAT16:  # by hand, since Triton's interpreter truncates
        bits = value.to(tl.uint32, bitcast=True)
        halves = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16)
    else:
        halves = value.to(tl.float16).to(tl.uint16, bitcast=True)
    return halves


def _unspecialised(function):
    names = [name for name in inspect.signature(function).parameters if name != "LANES"]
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
    key_low: tl.uint32,
    key_high: tl.uint32,
    start: tl.int64,
    columns: tl.int32,
    column_bytes: tl.int64,
    rows: tl.int32,
    row_bytes: tl.int64,
    row_step: tl.int64,
    size_0: tl.int32,
    bytes_0: tl.int64,
    step_0: tl.int64,
    size_1: tl.int32,
    bytes_1: tl.int64,
    step_1: tl.int64,
    bytes_2: tl.int64,
    step_2: tl.int64,
    aligned: tl.int32,
    shift: tl.int32,
    turns: tl.int32,
    across: tl.int32,
    down: tl.int32,
    turn_rows: tl.int32,
    turn_columns: tl.int32,
    turn_bytes: tl.int64,
    turn_blocks: tl.int64,
    LANES: tl.constexpr,
):
    """The arguments from `columns` on come from a `Geometry`, with its strides in bytes.

    Those named `turn_` say how far a lane moves from one turn to the next.
    """
    program, lane = tl.program_id(0), tl.arange(0, LANES)
    width, height = tl.maximum(turn_columns // 4 * turns, 1 << shift), LANES >> shift
    block = program % across * width + (lane & ((1 << shift) - 1))
    program //= across
    row = program % down * tl.maximum(turn_rows * turns, height) + (lane >> shift)
    program //= down

    address, index = tl.cast(out, tl.int64), tl.cast(start, tl.int64)
    if program > 0:
        i0, i1, i2 = program % size_0, program // size_0 % size_1, program // size_0 // size_1
        i0, i1, i2 = i0.to(tl.int64), i1.to(tl.int64), i2.to(tl.int64)
        address += i0 * bytes_0 + i1 * bytes_1 + i2 * bytes_2
        index += i0 * step_0 + i1 * step_1 + i2 * step_2
    indices = index + row.to(tl.int64) * row_step
    if row_starts != 0:
        starts = tl.cast(row_starts, tl.int64).to(tl.pointer_type(tl.int64))
        indices += tl.load(starts + row, mask=row < rows, other=0)

    column = 4 * block - (indices & 3).to(tl.int32)
    addresses = address + row.to(tl.int64) * row_bytes + column.to(tl.int64) * column_bytes
    counter = (indices.to(tl.uint64) >> 2) + block.to(tl.uint64)
    low = tl.cast(low_bits, tl.int64).to(tl.float64, bitcast=True)
    high = tl.cast(high_bits, tl.int64).to(tl.float64, bitcast=True)
    k0, k1 = tl.cast(key_low, tl.uint32), tl.cast(key_high, tl.uint32)
    for _ in range(turns):
        w0, w1, w2, w3 = _philox(k0, k1, counter)
        words = tl.join(tl.join(w0, w2), tl.join(w1, w3)).reshape(LANES, 4)
        value = _value(words.to(tl.int32, bitcast=True), scalars, form)
        must_clamp = tl.cast(clamps, tl.int32)
        while must_clamp != 0:  # 1 or 0. The assembler would run both sides of an `if`.
            value = _clamp(value, low.to(tl.float32), high.to(tl.float32))
            must_clamp >>= 1
        if aligned != 0:
            inside = (row < rows) & (column < columns)
            if dtype < BFLOAT16:
                _store_blocks(value.to(tl.uint32, bitcast=True), addresses, inside)
            else:
                _store_blocks(_halves(value, dtype), addresses, inside)
        else:
            even, odd = tl.split(value.reshape(LANES, 2, 2))
            e0, e2 = tl.split(even)
            e1, e3 = tl.split(odd)
            at = addresses
            for k in range(4):
                within = (row < rows) & (column + k >= 0) & (column + k < columns)
                if dtype < BFLOAT16:
                    _store_each(e0.to(tl.uint32, bitcast=True), at, within)
                elif dtype == FLOAT64:
                    _store_each(_clamp(e0.to(tl.float64), low, high), at, within)
                else:
                    _store_each(_halves(e0, dtype), at, within)
                e0, e1, e2, at = e1, e2, e3, at + column_bytes
        row, column = row + turn_rows, column + turn_columns
        addresses += turn_bytes
        counter += tl.cast(turn_blocks, tl.uint64)
