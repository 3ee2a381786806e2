"""How another library's config format plugs in, without `shard` knowing its schema.

A `Translator` turns the format into flat keys. A `Dialect` answers the few questions that must wait
for the model and the ranks.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from shardinit.model import match_modules
from shardinit.parallel.config.yaml_files import Origin

PATTERN_KEYS = ("sub_modules_to_wrap", "ignored_modules", "recompute_modules", "moe_modules")

Modules = dict[str, nn.Module]  # by canonical name


class Match(NamedTuple):
    """The modules that a pattern selects, and a message for each part of it that selects none."""

    pattern: str
    modules: Modules
    misses: list[str]

    @classmethod
    def of(cls, pattern: str, model: nn.Module) -> "Match":
        misses: list[str] = []
        return cls(pattern, match_modules(pattern, model, on_miss=misses.append), misses)


class Dialect:
    """The rules of a config's format. These are the flat format's, and others override them."""

    def key_path(self, key: str) -> str:
        """Return the dotted path under which the format has this flat key."""
        return key

    def patterns(self, flat: Mapping[str, Any]) -> dict[str, Sequence[str]]:
        """Return the patterns to match, by key: those of the flat config, and any of its own."""
        return {key: flat[key] or () for key in PATTERN_KEYS}

    def match(self, patterns: Sequence[str], model: nn.Module) -> list[Match]:
        """Match the patterns of one key."""
        return [Match.of(pattern, model) for pattern in patterns]

    def unit_of(self, name: str, found: Mapping[str, Modules]) -> str:
        """Return the unit that serves a listed module. `found` has each key's modules."""
        return name

    def in_prefetch_order(self, units: Modules, listed: Sequence[Match]) -> Iterable[str]:
        """Return the names of `units`, which come in the model's order."""
        return units

    def expert_warnings(self, experts: Modules) -> Mapping[str, str]:
        """Return a message for each key that these experts do not read."""
        return {}

    def rank_problems(self, ranks: int) -> Mapping[str, str]:
        """Return a message for each size of its own that does not fit this many ranks."""
        return {}

    def settings(self) -> Mapping[str, object]:
        """Return the values beyond the flat keys on which the ranks must agree."""
        return {}


class Translator(Protocol):
    def __call__(
        self, values: Mapping[Any, object], origin: Origin, /, *, strict: bool
    ) -> tuple[Mapping[str, object], Dialect] | None:
        """Return the flat keys that say the same, or None if `values` are in another format."""


TRANSLATORS: list[Translator] = []  # one for each format other than the flat one
