"""Measure the error of `Normal(0, 1)` against SciPy over all 2**32 words. Takes a few minutes.

A word enters the formula only through two conversions to float32, so runs of neighbouring words
share a value. The true quantile rises, so a run's worst error is at one of its ends.
"""

import sys

import numpy as np
from scipy.special import ndtri

from shardinit.stream.forms import Gaussian
from shardinit.stream.reference import values

BOUND = 1e-5
CHUNK = 2**15


def quantile(words):
    """In float64, where (word + 1/2) / 2**32 is exact."""
    return ndtri((words + 0.5) * 2.0**-32)


def ends_of_runs(words):
    """The first and the last word of each run, side by side."""
    changes = np.zeros(len(words) - 1, bool)
    for converted in (words, words ^ np.uint32(2**31)):
        floats = converted.view(np.int32).astype(np.float32)
        changes |= floats[1:] != floats[:-1]
    lasts = np.append(np.flatnonzero(changes), len(words) - 1)
    return np.stack([words[np.append(0, lasts[:-1] + 1)], words[lasts]])


def worst_in(words):
    """The largest error, and its word."""
    ends = ends_of_runs(words)
    errors = np.abs(values(Gaussian(0.0, 1.0), ends[0]) - quantile(ends))
    return np.nan_to_num(errors.max(), nan=np.inf), ends.flat[errors.argmax()]


def main():
    ramp = np.arange(CHUNK, dtype=np.uint32)
    error, word = max(worst_in(ramp + np.uint32(first)) for first in range(0, 2**32, CHUNK))
    print(f"Worst of all 2**32 words: {error:.2e} sigma, at {word:#010x}. The bound is {BOUND}.")
    return 0 if error <= BOUND else 1


if __name__ == "__main__":
    sys.exit(main())
