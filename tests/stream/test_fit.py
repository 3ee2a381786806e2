"""Each distribution against SciPy: word by word, and as a sample."""

from dataclasses import astuple
from math import inf

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from shardinit import Key, init
from shardinit.stream import Normal, TruncNormal, Uniform
from shardinit.stream.forms import FORMS, Words
from shardinit.stream.formula import formula_of
from tests.stream.cases import FLOATS, RANDOM, TRUNCATED, drawn, hard_words

KEY = Key(0, "fit")
WORDS = hard_words(1000)
PROBABILITIES = (WORDS + 0.5) / 2**32
INITIALISERS = {Uniform: init.uniform_, Normal: init.normal_, TruncNormal: init.trunc_normal_}


def cdf(distribution, x):
    match distribution:
        case Uniform(a, b):
            return stats.uniform.cdf(x, a, b - a)
        case Normal(mean, std):
            return stats.norm.cdf(x, mean, std)
        case TruncNormal(_, std, a, b) if b - a < 1e-9 * std:  # too narrow for SciPy, and flat
            return stats.uniform.cdf(x, a, b - a)
        case TruncNormal(mean, std, a, b):
            alpha, beta, z = ((value - mean) / std for value in (a, b, x))
            if alpha + beta < 0:
                return 1 - cdf(TruncNormal(0, 1, -beta, -alpha), -z)
            logs = [stats.norm.logsf(value) - stats.norm.logsf(alpha) for value in (z, beta)]
            return np.expm1(logs[0]) / np.expm1(logs[1])


def cdf_error(distribution):
    return np.abs(cdf(distribution, drawn(distribution, "float32", WORDS)) - PROBABILITIES).max()


def sample(distribution, dtype, count=200_000):
    out = torch.empty(count, dtype=getattr(torch, dtype))
    return INITIALISERS[type(distribution)](out, *astuple(distribution), key=KEY)


def test_the_cases_reach_every_form():
    assert {type(formula_of(case, "float32").form) for case in RANDOM} == set(FORMS) - {Words}


def test_a_normal_is_within_its_bound_of_the_true_quantile():
    words = np.append(hard_words(50_000), np.arange(4096, dtype=np.uint32))
    values = drawn(Normal(0, 1), "float32", words)
    assert np.abs(values - special.ndtri((words + 0.5) / 2**32)).max() <= 1e-5
    assert values.min() < -6
    assert values.max() > 6


@pytest.mark.parametrize("distribution", RANDOM, ids=str)
def test_each_word_gives_its_own_quantile(distribution):
    assert cdf_error(distribution) <= 1e-4


@settings(max_examples=150)
@given(
    st.floats(-4, 4) | st.floats(0, 40) | st.floats(0, 500),
    st.floats(-5, 2).map(lambda power: 10**power) | st.floats(0.01, 1) | st.just(inf),
    st.booleans(),
)
def test_any_truncation_is_within_its_bound(alpha, width, mirrored):
    # With a bound at 0, float32 resolves the interval however far out it lies.
    distribution = (
        TruncNormal(alpha, 1, -width, 0) if mirrored else TruncNormal(-alpha, 1, 0, width)
    )
    assert cdf_error(distribution) <= 1e-4


@pytest.mark.parametrize("distribution", RANDOM, ids=str)
def test_a_sample_fits(distribution):
    values = sample(distribution, "float32").double().numpy()
    assert stats.kstest(values, lambda x: cdf(distribution, x)).pvalue > 0.01


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (0, inf), (5, 6), (-21, -20), (0.7, 0.71)])
def test_a_truncated_sample_has_scipys_moments(a, b):
    values, law = sample(TruncNormal(0, 1, a, b), "float64"), stats.truncnorm(a, b)
    assert values.mean() == pytest.approx(law.mean(), abs=4 * law.std() / len(values) ** 0.5)
    assert values.std() == pytest.approx(law.std(), rel=0.01)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("distribution", TRUNCATED, ids=str)
def test_the_extreme_words_give_finite_values_inside_the_bounds(distribution, dtype):
    values = drawn(distribution, dtype, WORDS)
    a, b = torch.tensor([distribution.a, distribution.b], dtype=getattr(torch, dtype)).tolist()
    assert np.isfinite(values).all()
    assert a <= values.min() <= values.max() <= b


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("a", "b"), [(0, 1), (-1, 1), (-1, 0), (-0.1, 0.7), (100, 101), (0, 1e-6)])
def test_a_uniform_lies_strictly_inside(a, b, dtype):
    values = drawn(Uniform(a, b), dtype, WORDS)
    assert a < values.min() <= values.max() < b


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("a", "b"), [(-1, 1), (0, 1)])
def test_a_narrow_uniform_has_no_bias(a, b, dtype):
    evenly = np.arange(2**13, 2**32, 2**14).astype(np.uint32)
    assert drawn(Uniform(a, b), dtype, evenly).mean() == pytest.approx((a + b) / 2, abs=2e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_erfinv_of_a_uniform_is_finite(dtype):
    assert sample(Uniform(-1, 1), dtype).erfinv_().isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS[1:])
@pytest.mark.parametrize("distribution", [Normal(0.1, 0.02), TruncNormal(0, 1, -2, 2)], ids=str)
def test_every_dtype_holds_the_float32_draw_converted(distribution, dtype):
    expected = sample(distribution, "float32").to(getattr(torch, dtype))
    assert torch.equal(sample(distribution, dtype), expected)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "distribution",
    [Normal(0.1, 0), Uniform(0.1, 0.1), TruncNormal(0, 1, 0.1, 0.1), TruncNormal(7, 0, 0, 0.1)],
    ids=str,
)
def test_no_spread_fills_the_constant(distribution, dtype):
    expected = torch.full((99,), 0.1, dtype=getattr(torch, dtype))
    assert torch.equal(sample(distribution, dtype, 99), expected)
