"""Keys, windows and distributions refuse bad input by name."""

import decimal
from math import inf, nan

import numpy as np
import pytest
import torch

from shardinit.stream import Bits, Key, Normal, TruncNormal, Uniform, Window
from shardinit.stream.formula import formula_of


@pytest.mark.parametrize(
    ("kind", "arguments", "error", "message"),
    [
        (Normal, (0, -1), ValueError, "std must be at least 0"),
        (Normal, (0, inf), ValueError, "std must be finite"),
        (Normal, (nan, 1), ValueError, "mean must be a number"),
        (Normal, ("0", 1), TypeError, "mean must be a number"),
        (Uniform, (1, 0), ValueError, "a must be at most b"),
        (Uniform, (0, inf), ValueError, "b must be finite"),
        (TruncNormal, (0, -1, 0, 1), ValueError, "std must be at least 0"),
        (TruncNormal, (0, 1, 2, 1), ValueError, "a must be at most b"),
        (TruncNormal, (0, 1, nan, 1), ValueError, "a must be a number"),
        (TruncNormal, (0, 1, inf, inf), ValueError, "a and b are both inf"),
        (Key, (1.0, "w"), TypeError, "seed must be an integer"),
        (Key, (True, "w"), TypeError, "seed must be an integer"),
        (Key, (0, 3), TypeError, "name must be a string"),
        (Window, ((4, 4), (0,)), ValueError, "offsets .* one entry for each dim"),
        (Window, ((4,), (5,)), ValueError, "offsets .* outside"),
        (Window, ((4,), (-1,)), ValueError, "offsets must not be negative"),
        (Window, (4, (0,)), TypeError, "global_shape must be a sequence of integers"),
        (Window, ((2**32, 2**31), (0, 0)), ValueError, r"global_shape .* under 2\*\*63"),
        (formula_of, (Normal(0, 1), "int64"), TypeError, "tensor has dtype int64"),
        (formula_of, (Bits(), "float32"), TypeError, "tensor must have dtype int32"),
        (formula_of, (Normal(0, 1e4), "float16"), ValueError, "overflow float16"),
        (formula_of, (Uniform(0, 1e5), "float16"), ValueError, "overflow float16"),
        (formula_of, (Normal(0, 1e38), "float64"), ValueError, "overflow"),
        (formula_of, (Uniform(-3e38, 3e38), "float32"), ValueError, "overflows float32"),
    ],
)
def test_bad_input_is_named(kind, arguments, error, message):
    with pytest.raises(error, match=message):
        kind(*arguments)


def test_any_kind_of_integer_is_the_same_seed():
    assert {Key(seed, "w").value for seed in (3, np.int64(3), torch.tensor(3))} == {
        Key(3, "w").value
    }


def test_a_window_knows_its_global_indices():
    window, indices = Window((3, 5, 7), (1, 2, 3)), torch.arange(105).view(3, 5, 7)
    assert (window.start, window.steps) == (indices[1, 2, 3], indices.stride())


def test_the_users_decimal_context_does_not_change_a_formula():
    distribution = TruncNormal(0, 1, 5, 6)
    expected = formula_of(distribution, "float32")
    with decimal.localcontext(prec=3, traps=[decimal.Inexact, decimal.FloatOperation]):
        assert formula_of.__wrapped__(distribution, "float32") == expected
