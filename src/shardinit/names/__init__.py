"""Dotted names that wrappers do not change, and the patterns that select them."""

from shardinit.names.matching import match_modules, match_tensors
from shardinit.names.paths import canonical, join, named_modules, parents, without_indices
from shardinit.names.patterns import Pattern, did_you_mean

__all__ = [
    "Pattern",
    "canonical",
    "did_you_mean",
    "join",
    "match_modules",
    "match_tensors",
    "named_modules",
    "parents",
    "without_indices",
]
