"""The definition of every random value, without torch."""

from shardinit.stream.distributions import Bits, Distribution, Normal, TruncNormal, Uniform
from shardinit.stream.key import Key
from shardinit.stream.vectors import STREAM_VERSION
from shardinit.stream.window import Window

__all__ = [
    "STREAM_VERSION",
    "Bits",
    "Distribution",
    "Key",
    "Normal",
    "TruncNormal",
    "Uniform",
    "Window",
]
