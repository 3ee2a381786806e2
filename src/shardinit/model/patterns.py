"""The syntax of patterns: `model.layers.{*}`, `layers.{0-20,25}`, `{**}.bias`, `nn.Linear`."""

import difflib
import itertools
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

from shardinit.errors import ConfigError
from shardinit.model.paths import canonical

MAX_INDEX = 999_999
MAX_LENGTH = 1000

_BRACES = re.compile(r"\{([^{}]*)\}")
_ANY_PARTS = re.compile(r"\{\s*\*\*\s*\}")
_DOTS = re.compile(r"\.(?![^{}]*\})")  # outside braces
_RANGE = re.compile(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?")
_VARIABLE = re.compile(r"\{[^{}]*\}|(?<![^.])[0-9]+(?![^.])")  # braces, or a part that is a number

_Indices = tuple[range, ...]  # sorted and disjoint

# For each library that mangles a Python module's dotted path: the path as a person writes it.
PATH_UNMANGLERS: list[Callable[[str], str]] = []


@dataclass(frozen=True)
class Pattern:
    """A parsed pattern. It stands for dotted paths and for classes."""

    text: str
    _regex: re.Pattern[str] = field(repr=False)  # one group for each list of indices
    _listed: tuple[_Indices, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ConfigError` for bad syntax. The cost does not depend on a range's size."""
        if not isinstance(text, str):
            raise ConfigError(f"a pattern is a string such as 'layers.{{*}}', not {text!r}.")
        text = text.strip()
        _check_shape(text)
        # Each part is matched with a dot after it, so that `{**}` can stand for none.
        regex, listed = "", []
        for part in _DOTS.split(canonical(text)):
            if _ANY_PARTS.fullmatch(part):
                regex += r"(?:[^.]+\.)*"
                continue
            first, *pieces = _BRACES.split(part)
            regex += re.escape(first)
            for inside, literal in zip(pieces[::2], pieces[1::2], strict=True):
                if inside.strip() == "*":
                    regex += "[^.]+"
                else:
                    regex += "([0-9]+)"
                    listed.append(_parse_indices(inside, text))
                regex += re.escape(literal)
            regex += r"\."
        return cls(text, re.compile(regex), tuple(listed))

    def matches_name(self, name: str) -> bool:
        return self._indices_in(name) is not None

    def matches_class(self, cls: type) -> bool:
        """Return whether the pattern names `cls` or a base class. Nothing is imported to find out.

        Parts of the class's module may be left out, as in `torch.nn.Linear` and `nn.Linear`.
        """
        *qualifier, name = _plain_path(self.text).split(".")
        return any(
            base.__name__ == name and _is_subsequence(qualifier, _qualifier_of(base))
            for base in cls.__mro__
        )

    def missing(self, names: Iterable[str]) -> Iterator[str]:
        """Yield the pattern spelt out for each choice of listed indices that `names` lack."""
        if self._listed:
            found = {self._indices_in(name) for name in names}
            yield from (self._spell(c) for c in _choices(self._listed) if c not in found)

    def suggestion(self, names: Iterable[str], classes: Collection[type]) -> str:
        """Return a sentence that gives the nearest pattern that would match, or nothing."""
        template = _VARIABLE.sub("{*}", self.text)
        templates = dict.fromkeys(_VARIABLE.sub("{*}", name) for name in names if name)
        longer = [other for other in templates if other.endswith(f".{template}")]
        dotted = "." in self.text
        spellings = {f"{c.__module__}.{c.__name__}" if dotted else c.__name__ for c in classes}
        bare = self.text.rpartition(".")[2]
        moved = sorted({c.__name__ for c in classes} & {bare})
        near = longer or moved or difflib.get_close_matches(template, [*templates, *spellings], 1)
        if not near:
            return ""
        best = _with_variables(near[0], _VARIABLE.findall(self.text))
        return f" Did you mean {near[0] if best == self.text else best!r}?"

    def _indices_in(self, name: str) -> tuple[int, ...] | None:
        if (match := self._regex.fullmatch(f"{name}.")) is None:
            return None
        indices = tuple(map(int, match.groups()))
        pairs = zip(indices, self._listed, strict=True)
        return indices if all(any(i in r for r in ranges) for i, ranges in pairs) else None

    def _spell(self, choice: tuple[int, ...]) -> str:
        indices = iter(choice)
        return _BRACES.sub(lambda m: m[0] if "*" in m[1] else str(next(indices)), self.text)


def _check_shape(text: str) -> None:
    if len(text) > MAX_LENGTH:
        raise ConfigError(f"{reprlib.repr(text)} is longer than {MAX_LENGTH} characters.")
    outside = _BRACES.sub("\0", text)
    if "{" in outside or "}" in outside:
        raise ConfigError(f"{text!r} has unbalanced braces.{_balanced(text)}")
    if "*" in outside:
        fixed = re.sub(r"(?<![{*])\*+(?![*}])", lambda stars: f"{{{stars[0][:2]}}}", text)
        raise ConfigError(f"{text!r} has a '*' outside braces. Did you mean {fixed!r}?")
    if not all(parts := outside.split(".")):
        fix = f" Did you mean {fixed!r}?" if (fixed := re.sub(r"\.+", ".", text).strip(".")) else ""
        raise ConfigError(f"{text!r} has an empty name in it.{fix}")
    if any(part.count("\0") > 2 for part in parts):  # matching would backtrack without bound
        raise ConfigError(f"{text!r} has more than two pairs of braces between two dots.")
    count = len(_ANY_PARTS.findall(text))
    if count > 3 or count > sum(map(bool, map(_ANY_PARTS.fullmatch, text.split(".")))):
        raise ConfigError(
            f"{text!r}: '{{**}}' stands for whole dotted parts, as in '{{**}}.bias', and may be "
            "used at most three times."
        )


def _balanced(text: str) -> str:
    """Suggest `text` with one pair of braces around each part that has any."""
    parts = [re.sub("[{}]", "", part) for part in text.split(".")]
    fixed = ".".join(
        f"{{{bare}}}" if bare != part and re.fullmatch(r"\*|[0-9][0-9,\s-]*", bare) else bare
        for bare, part in zip(parts, text.split("."), strict=True)
    )
    return f" Did you mean {fixed!r}?" if fixed.strip(".") else ""


def _parse_indices(inside: str, text: str) -> _Indices:
    merged: list[range] = []
    for new in sorted((_parse_range(item, text) for item in inside.split(",")), key=lambda r: r[0]):
        if merged and new.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, new.stop))
        else:
            merged.append(new)
    return tuple(merged)


def _parse_range(item: str, text: str) -> range:
    if (match := _RANGE.fullmatch(item)) is None:
        raise ConfigError(
            f"{text!r} has {item.strip()!r} in braces. "
            "Write '{*}', or indices and ranges such as '{0-20,25}'."
        )
    first, last = int(match[1]), int(match[2] or match[1])
    if max(first, last) > MAX_INDEX:
        raise ConfigError(f"{text!r} lists an index above {MAX_INDEX}. Write '{{*}}' for all.")
    if first > last:
        fixed = text.replace(item, f"{last}-{first}")
        raise ConfigError(f"{text!r} has a range that runs backwards. Did you mean {fixed!r}?")
    return range(first, last + 1)


def _choices(listed: tuple[_Indices, ...]) -> Iterator[tuple[int, ...]]:
    """Yield what `itertools.product` would, without first expanding every range."""
    if not listed:
        yield ()
        return
    for index in itertools.chain(*listed[0]):
        for rest in _choices(listed[1:]):
            yield (index, *rest)


def _with_variables(template: str, variables: list[str]) -> str:
    if template.count("{*}") != len(variables):
        return template
    remaining = iter(variables)
    return _BRACES.sub(lambda _: next(remaining), template)


def _qualifier_of(cls: type) -> list[str]:
    return _plain_path(f"{cls.__module__}.{cls.__qualname__}").split(".")[:-1]


def _plain_path(path: str) -> str:
    for unmangle in PATH_UNMANGLERS:
        path = unmangle(path)
    return path


def _is_subsequence(few: list[str], many: list[str]) -> bool:
    remaining = iter(many)
    return all(part in remaining for part in few)
