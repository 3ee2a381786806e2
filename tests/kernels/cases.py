"""Jobs in every layout, as plain data that another process or machine can be given."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st

from shardinit.kernels.interface import KernelArgs
from shardinit.stream import Bits, Distribution, Normal, Window
from shardinit.stream.formula import formula_of
from shardinit.stream.philox import words_at
from shardinit.stream.reference import elements
from shardinit.stream.vectors import EXTREME_INDICES, KEY
from tests.stream.cases import DEGENERATE, FLOATS, RANDOM

UNTOUCHED = 0xA5
DRAWS = [(Bits(), "int32")] + [(case, dtype) for case in RANDOM + DEGENERATE for dtype in FLOATS]


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    steps: tuple[int, ...]
    start: int = 0
    distribution: Distribution = Normal(0, 1)  # noqa: RUF009 (it is frozen)
    dtype: str = "float32"
    key: int = KEY.value
    row_starts: tuple[int, ...] | None = None
    margin: int = 0
    """Elements of memory before the tensor, and after it."""

    def blank(self, device="cpu"):
        """Memory as bytes, and the tensor in it."""
        span = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        dtype = getattr(torch, self.dtype)
        size = (span + 2 * self.margin) * dtype.itemsize
        memory = torch.full((size,), UNTOUCHED, dtype=torch.uint8, device=device)
        return memory, memory.view(dtype).as_strided(self.shape, self.strides, self.margin)

    def job(self, device="cpu"):
        starts = self.row_starts and torch.tensor(self.row_starts, device=device)
        formula = formula_of(self.distribution, self.dtype)
        return KernelArgs(formula, self.key, self.start, self.steps, starts)

    def filled(self, kernel, device="cpu"):
        """All of the memory, so that a stray write shows too."""
        memory, out = self.blank(device)
        kernel(out, self.job(device))
        return memory.cpu().numpy()

    def expected(self):
        """As `filled`, from the definition and with no code from the kernels."""
        places = np.indices(self.shape).reshape(len(self.shape), math.prod(self.shape))
        indices = self.start + np.array(self.steps, np.int64) @ places
        if self.row_starts:
            indices += np.array(self.row_starts)[places[0]]
        values = elements(self.job().formula, words_at(self.key, indices.astype(np.uint64)))
        memory = self.blank()[0].numpy()
        memory.view(values.dtype)[self.margin + np.array(self.strides, np.int64) @ places] = values
        return memory


# Each is enough work for three threads.
LARGE = {
    "flat": Case((400_003,), (1,), (1,), start=2**34 - 200_001),
    "columns": Case((6201, 64), (64, 1), (4096, 1), start=1024),
    "ragged": Case((397, 1001), (1003, 1), (2**33 + 1, 1), start=3),
    "transposed": Case((700, 571), (1, 700), (571, 1)),
    "transposed, on blocks": Case((701, 572), (1, 704), (572, 1)),
    "three dims": Case((61, 83, 79), (79, 61 * 79, 1), (10**6, 1000, 1)),
}


def first_difference(found, expected):
    """The first byte that differs, or None. Short to print, unlike the bytes."""
    assert len(found) == len(expected)
    return next(iter(np.flatnonzero(found != expected)), None)


def around_extreme_words(distribution, dtype):
    """Rows that hold the least and greatest words, among ordinary ones."""
    starts = tuple(index - 40 for index in EXTREME_INDICES)
    return Case((6, 170), (170, 1), (0, 1), 0, distribution, dtype, row_starts=starts)


# Lengths on both sides of a vector, a batch and a tile.
_LENGTHS = st.integers(1, 9) | st.integers(1, 130) | st.sampled_from([64, 1532, 1536, 1537, 3100])
_FAR = st.sampled_from([0, 2**31, 2**32, 2**34, 2**40, 2**61])


@st.composite
def cases(draw, most_elements=12_000):
    shape = []
    for _ in range(draw(st.sampled_from([2, 1, 2, 3, 3, 4, 6, 7, 0]))):
        shape.append(min(draw(_LENGTHS if len(shape) < 2 else st.integers(1, 4)), most_elements))
        most_elements //= shape[-1]
    shape = tuple(draw(st.permutations(shape)))

    order, strides, stride = list(range(len(shape)))[::-1], [0] * len(shape), 1
    for dim in draw(st.just(order) | st.permutations(order)):
        strides[dim] = stride * draw(st.sampled_from([1, 1, 1, 2]))
        stride = strides[dim] * shape[dim] + draw(st.sampled_from([0, 0, 0, 1, 4]))

    global_shape = [size + draw(st.sampled_from([0, 0, 1, 4, 37])) for size in shape]
    steps = list(Window(global_shape, [0] * len(shape)).steps)
    row_starts = None
    if shape and draw(st.integers(0, 5)) == 5:
        generator = np.random.default_rng(draw(st.integers(0, 99)))
        row_starts, steps[0] = tuple(generator.integers(2**40, size=shape[0]).tolist()), 0
    elif shape:
        steps[0] += draw(st.sampled_from([0, 0, 0, 2**33, 2**33 + 1]))

    start = max(0, draw(_FAR) + draw(st.just(0) | st.integers(-70, 70)))
    key, margin = draw(st.integers(0, 2**64 - 1)), draw(st.sampled_from([0, 1, 16]))
    distribution, dtype = draw(st.sampled_from(DRAWS))
    geometry = shape, tuple(strides), tuple(steps), start
    return Case(*geometry, distribution, dtype, key, row_starts, margin)
