"""Phrases that error messages share."""

import difflib
from collections.abc import Iterable


def listed(items: Iterable[str], separator: str = ", ", limit: int = 8) -> str:
    """Return the first few of `items`, and a count of the rest."""
    items = list(items)
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return separator.join(items[:limit] + rest)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that gives the nearest of `choices`; or nothing."""
    near = difflib.get_close_matches(word, list(choices), 1)
    return f" Did you mean {near[0]!r}?" if near else ""
