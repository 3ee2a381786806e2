"""Stream version 1, pinned. Every backend of every release must give these digests."""

import hashlib
import math
from dataclasses import dataclass

from shardinit.stream.distributions import Bits, Distribution, Normal, TruncNormal, Uniform
from shardinit.stream.key import Key

STREAM_VERSION = 1


@dataclass(frozen=True)
class Probe:
    """Element (i, j) has global index `start + i * row_step + row_starts[i] + j`."""

    shape: tuple[int, int]
    start: int
    row_step: int
    row_starts: tuple[int, ...] | None = None


KEY = Key(1, "vectors")
# Under KEY, the words at these indices are 0, 16 and 4149, then 2**32 less 1, 16 and 3667.
EXTREME_INDICES = (1070564717, 3309508010, 2013507800, 1161621628, 1326595000, 3430377954)
PROBES = (
    Probe((1, 4096), 0, 0),
    Probe((3, 37), 2**34 - 19, 2**40 + 1),  # crosses into the counter's second word
    Probe((6, 1), 0, 0, EXTREME_INDICES),
)


def digest(elements: bytes) -> str:
    """Of the elements of all probes, one after another, row-major and little-endian."""
    return hashlib.sha256(elements).hexdigest()[:16]


DIGESTS: dict[Distribution, dict[str, str]] = {
    Bits(): {"int32": "bb25ee4599de63c2"},
    Uniform(-0.1, 0.7): {
        "float32": "60117cbda49e5c9a",
        "bfloat16": "bfaee0ee61b0bddc",
        "float16": "b74f19a81e1b7df6",
        "float64": "53f5ec7f9b3a948e",
    },
    Normal(0.25, 0.02): {
        "float32": "8fb438c9a6dc76a6",
        "bfloat16": "5fa6c778abc7e537",
        "float16": "2ad9ac4749fb018a",
        "float64": "a15d04cf04a0e2fe",
    },
    TruncNormal(0, 1, -2, 2): {
        "float32": "e1a204f9e31c5e6b",
        "bfloat16": "af267a0b6cb2e5f9",
        "float16": "b3c62c6263e487c0",
        "float64": "b68415474eca3944",
    },
    TruncNormal(0.1, 0.3, 0.4, math.inf): {
        "float32": "c59f49b8884b90de",
        "bfloat16": "186d4cbffbc018fd",
        "float16": "fee66f3485721978",
        "float64": "6e917c4f254dcbc1",
    },
    TruncNormal(0, 1, -0.71, -0.7): {
        "float32": "ae524191b917db36",
        "bfloat16": "c8742275a940874b",
        "float16": "f1634e44da176f7f",
        "float64": "b949d4b65476cc0e",
    },
    TruncNormal(-3, 0.5, 0, math.inf): {
        "float32": "14e618559ad7cade",
        "bfloat16": "f65d0e064a4dd5ab",
        "float16": "b5cc4646982e7ce9",
        "float64": "21d5d60f1c22c6cb",
    },
}
