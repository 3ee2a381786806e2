"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): the source of every random word."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10

_LOW = 0xFFFFFFFF
_Lanes = NDArray[Any]  # uint64, which NumPy's stubs lose in arithmetic with an int


def philox(counter: tuple[_Lanes, _Lanes, _Lanes, _Lanes], key: int) -> NDArray[np.uint32]:
    """The four words of each counter, along a new last axis. Each lane holds 32 bits."""
    c0, c1, c2, c3 = counter
    k0, k1 = key & _LOW, key >> 32
    for _ in range(ROUNDS):
        p0, p1 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & _LOW, (p0 >> 32) ^ c3 ^ k1, p0 & _LOW
        k0, k1 = (k0 + KEY_INCREMENTS[0]) & _LOW, (k1 + KEY_INCREMENTS[1]) & _LOW
    return np.stack([c0, c1, c2, c3], axis=-1).astype(np.uint32)


def words_at(key: int, global_indices: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """The word of each element, given a flat array of global indices."""
    block, lane = global_indices >> 2, global_indices & 3
    zero = np.zeros_like(block)
    blocks = philox((block & _LOW, block >> 32, zero, zero), key)
    words: NDArray[np.uint32] = blocks[np.arange(len(block)), lane]
    return words
