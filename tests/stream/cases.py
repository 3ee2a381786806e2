"""Distributions that reach every form, and words that reach every branch."""

from math import inf

import numpy as np
import torch

from shardinit.stream import Normal, TruncNormal, Uniform
from shardinit.stream.formula import formula_of
from shardinit.stream.reference import elements

FLOATS = ("float32", "bfloat16", "float16", "float64")

TRUNCATED = [
    TruncNormal(0, 1, -2, 2),
    TruncNormal(0, 0.02, -2, 2),
    TruncNormal(0, 0.02, -0.04, 0.04),
    TruncNormal(0.3, 2, 0.3, inf),
    TruncNormal(0, 1, -inf, -1.5),  # almost too small for a slice
    TruncNormal(0, 1, -inf, -1.6),
    TruncNormal(0, 1, -0.05, 0.07),
    TruncNormal(0, 1, -0.71, -0.7),
    TruncNormal(-1, 1, 0, 1e-6),
    TruncNormal(-1, 1, 0, 1e-12),
    TruncNormal(0, 1, 5, 6),
    TruncNormal(0, 1, -21, -20),
    TruncNormal(-3, 0.5, 0, inf),
    TruncNormal(-300, 1, 0, inf),
]
RANDOM = [Uniform(0, 1), Uniform(-1, 1), Uniform(-0.1, 0.7), Normal(0, 1), Normal(-3, 0.02)]
RANDOM += TRUNCATED
DEGENERATE = [
    Normal(0.1, 0),
    Uniform(0.1, 0.1),
    Uniform(1, 1.001),  # holds no bfloat16
    Uniform(1, 1 + 1e-9),  # holds no float32
    Uniform(-1e-40, 0),  # subnormal in float32
    Normal(0, 1e-6),  # subnormal in float16
    Normal(0, 1e-39),
    TruncNormal(5, 0, -1, 2),
    TruncNormal(0.1, 1e-12, 0.1 - 1e-10, 0.1 + 1e-10),  # its mean in float32 is out of bounds
    TruncNormal(0, 1, 0.3, 0.3),
]


def hard_words(count):
    """Words spread evenly, and words that crowd towards 0, the middle and 2**32. Sorted."""
    near = np.unique(np.geomspace(1, 2**31, count).astype(np.int64)) - 1
    evenly = np.linspace(0, 2**32 - 1, count).astype(np.int64)
    words = [evenly, near, 2**31 - 1 - near, 2**31 + near, 2**32 - 1 - near]
    return np.unique(np.concatenate(words)).astype(np.uint32)


def drawn(distribution, dtype, words):
    """The reference's element for each word, widened to float64."""
    raw = torch.from_numpy(elements(formula_of(distribution, dtype), words))
    return raw.view(getattr(torch, dtype)).double().numpy()
