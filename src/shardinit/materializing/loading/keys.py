"""`key_map`: turn a checkpoint's keys into a model's names, and suggest such maps in errors."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from shardinit.errors import CheckpointError
from shardinit.formats import ExtraState
from shardinit.messages import listed
from shardinit.model import canonical, parents, without_indices
from shardinit.sources import LazyTensor

KeyMap = Mapping[str, str | None] | Callable[[str], str | None]

_T = TypeVar("_T", bound=LazyTensor | ExtraState)
_DDP_PART = "module"
_MAX_SHOWN_PREFIXES = 8


def renamed(
    tensors: Mapping[str, _T], key_map: KeyMap | None, names: Collection[str]
) -> dict[str, _T]:
    """Apply `key_map` and remove wrapper parts. `names` are those of the model's tensors."""
    rename = renamer(key_map, tensors)
    has_ddp_part = any(name.startswith(f"{_DDP_PART}.") for name in names)
    result: dict[str, _T] = {}
    for key, saved in tensors.items():
        new = rename(key)
        if new is None:
            continue
        if not isinstance(new, str):
            raise TypeError(f"key_map must return a string or None, but gave {new!r} for {key!r}")
        name = _without_ddp(canonical(new), names, has_ddp_part)
        if result.setdefault(name, saved) is not saved:
            raise clash(name, result[name].key, key)
    return result


def clash(name: str, first: str, second: str) -> CheckpointError:
    """Return the error for two keys that end up with one name."""
    return CheckpointError(
        f"The keys {first!r} and {second!r} both stand for {name!r}. "
        f"Leave one out, as in key_map={{{second!r}: None}}."
    )


def suggest_key_map(missing: Iterable[str], unused: Iterable[str]) -> dict[str, str] | None:
    """Return the prefix to remove or add that turns the most `unused` keys into `missing` names."""
    missing, unused = set(missing), set(unused)
    votes = Counter((head, "") for key in unused for head, tail in _cuts(key) if tail in missing)
    votes.update(("", head) for name in missing for head, tail in _cuts(name) if tail in unused)
    best = max(sorted(votes), key=votes.__getitem__, default=None)
    return dict([best]) if best and 2 * votes[best] >= len(missing) else None


def dropping_key_map(dropped: Collection[str], keys: Collection[str]) -> str:
    """Return the source code of a `key_map` that leaves out `dropped`, and no other of `keys`."""
    kept = {"", *(head for key in set(keys).difference(dropped) for head in (key, *parents(key)))}
    shortest = (min({key, *parents(key)} - kept, key=len, default=key) for key in dropped)
    heads = list(dict.fromkeys(shortest))
    if len(heads) <= _MAX_SHOWN_PREFIXES:
        return repr(dict.fromkeys(heads))
    kept_shapes = set(map(without_indices, kept))
    patterns: dict[str, list[str]] = {}
    for head in heads:
        if (shape := without_indices(head)) not in kept_shapes:
            patterns[r"\d+".join(map(re.escape, shape.split("{*}")))] = []
        else:
            parent, dot, last = head.rpartition(".")
            patterns.setdefault(re.escape(parent + dot), []).append(re.escape(last))
    choices = "|".join(p + f"({'|'.join(ends)})" * bool(ends) for p, ends in patterns.items())
    return f'lambda key: None if re.match(r"({choices})(\\.|$)", key) else key'


def _cuts(key: str) -> list[tuple[str, str]]:
    return [(key[: at + 1], key[at + 1 :]) for at, letter in enumerate(key) if letter == "."]


def _parts(key: str) -> tuple[str, ...]:
    return tuple(part for part in canonical(key.strip(".")).split(".") if part)


def renamer(key_map: KeyMap | None, keys: Collection[str]) -> Callable[[str], str | None]:
    """Return `key_map` as a function. Raise if it has a prefix that begins none of `keys`."""
    if callable(key_map):
        return key_map
    if key_map is None:
        return str
    if not isinstance(key_map, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in key_map.items()
    ):
        raise TypeError(
            'key_map must be a function, or map prefixes to prefixes as {"model.": ""} does, '
            f"not {key_map!r}"
        )
    heads = {parts[:n] for parts in map(_parts, keys) for n in range(len(parts) + 1)}
    if idle := [repr(old) for old in key_map if _parts(old) not in heads]:
        raise CheckpointError(
            f"key_map has prefixes that begin no key of the checkpoint: {listed(idle)}. A prefix "
            f"is whole dotted parts, not a regular expression. The keys are {listed(keys)}."
        )
    table = {_parts(old): new for old, new in key_map.items()}

    def rename(key: str) -> str | None:
        parts = _parts(key)
        for length in range(len(parts), -1, -1):
            if parts[:length] in table:
                new = table[parts[:length]]
                return None if new is None else ".".join(_parts(new) + parts[length:])
        return key

    return rename


def _without_ddp(key: str, names: Collection[str], has_ddp_part: bool) -> str:
    """Remove DDP's "module." from `key`, unless the model has a module of that name there."""
    if key in names:
        return key
    bare = ".".join(part for part in key.split(".") if part != _DDP_PART)
    if bare in names:
        return bare
    tail = key.removeprefix(f"{_DDP_PART}.")
    return tail if tail in names or not has_ddp_part else key
