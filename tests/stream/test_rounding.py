"""The exact arithmetic that the definition rests on."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from shardinit.stream import TruncNormal, Uniform
from shardinit.stream.formats import FORMATS
from shardinit.stream.formula import formula_of
from shardinit.stream.reference import fma
from tests.stream import page
from tests.stream.cases import FLOATS

singles = st.floats(-(2.0**40), 2.0**40, width=32)


@given(singles, singles, singles)
@example(1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23)  # rounding through float64 gets these wrong
@example(1 + 2**-23, 2**-47 - 2**-24, 1 + 2**-23)
def test_fma_rounds_once(a, b, c):
    assert fma(np.float32([a]), b, c).item() == page.fma(a, b, c)


@given(st.floats(allow_nan=False) | singles | st.floats(-2, 2), st.sampled_from(FLOATS))
@example(65519.0, "float16")
@example(65520.0, "float16")
@example(1 + 2**-8 + 2**-30, "bfloat16")
def test_a_scalar_rounds_as_in_torch(value, dtype):
    tensor = torch.tensor(value, dtype=torch.float64)
    tensor = tensor if dtype == "float64" else tensor.float().to(getattr(torch, dtype))
    assert FORMATS[dtype].nearest(value) == tensor.item()


@given(st.floats(-6e4, 6e4) | st.sampled_from([0.0, 1.0, -1.0, 2**-24]), st.sampled_from(FLOATS))
def test_above_and_below_are_the_nearest_neighbours(value, dtype):
    ends = [FORMATS[dtype].below(value), FORMATS[dtype].above(value)]
    tensor = torch.tensor(ends, dtype=getattr(torch, dtype))
    inner_low, inner_high = tensor.nextafter(tensor.flip(0)).tolist()
    assert tensor.tolist() == ends
    assert ends[0] < value <= inner_low
    assert inner_high <= value < ends[1]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "distribution", [Uniform(0, 1), Uniform(-1, 0), TruncNormal(0, 1, 5, math.inf)], ids=str
)
def test_flushing_denormals_does_not_change_a_formula(distribution, dtype):
    expected = formula_of(distribution, dtype)
    torch.set_flush_denormal(True)
    try:
        formula = formula_of.__wrapped__(distribution, dtype)
    finally:
        torch.set_flush_denormal(False)
    assert formula == expected
