"""Find what a pattern stands for in a model. Each pattern costs one pass over the names."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from torch import nn

from shardinit.errors import ConfigError
from shardinit.model.inventory import global_names
from shardinit.model.paths import named_modules, parents
from shardinit.model.patterns import Pattern

_Modules = Sequence[tuple[str, nn.Module]]


def match_modules(
    patterns: str | Iterable[str],
    model: nn.Module,
    *,
    on_miss: Callable[[str], None] | None = None,
) -> dict[str, nn.Module]:
    """Return the modules that any pattern matches, by canonical name, in the model's order.

    A module matched twice counts once, and a wrapped one is given without its wrappers.
    A pattern that matches nothing, or lists an index that does not exist, raises `ConfigError`,
    unless there is an `on_miss` to take the message.
    """
    modules = list(named_modules(model))
    matched: set[str] = set()
    for text in [patterns] if isinstance(patterns, str) else patterns:
        pattern = Pattern.parse(text)
        found = _module_names(pattern, modules)
        if problem := _problem(pattern, found, modules, (), "module"):
            if on_miss is None:
                raise ConfigError(problem)
            on_miss(problem)
        matched |= found
    unique: dict[int, tuple[str, nn.Module]] = {}
    for name, module in dict(modules).items():  # the innermost module of a name comes last
        if name in matched:
            unique.setdefault(id(module), (name, module))
    return dict(unique.values())


def match_tensors(
    pattern: str, model: nn.Module, names: Collection[str], *, strict: bool = True
) -> set[str]:
    """Return the canonical `names` that the pattern matches, or that are in a module it matches.

    Bad syntax raises `ConfigError`. If `strict`, so do a missing listed index and an empty result.
    """
    parsed, modules = Pattern.parse(pattern), list(named_modules(model))
    owners, renamed = _module_names(parsed, modules), global_names(model)
    local_names = {name: local for local, name in renamed.items()}
    # A name in a pattern is one of the whole model, but a class is that of a local module.
    of_class = {name for name in owners if not parsed.matches_name(name)}
    owners |= set(filter(parsed.matches_name, {p for name in local_names for p in parents(name)}))
    found = set(filter(parsed.matches_name, names))
    if strict and (problem := _problem(parsed, found | owners, modules, names, "tensor or module")):
        raise ConfigError(problem)
    if owners:
        by_name = owners - of_class
        found.update(name for name in names if not by_name.isdisjoint(parents(name)))
        found.update(n for n in names if not of_class.isdisjoint(parents(local_names.get(n, n))))
    if strict and not found:
        raise ConfigError(f"{parsed.text!r} matches only modules that hold no tensor to fill.")
    return found


def _module_names(pattern: Pattern, modules: _Modules) -> set[str]:
    classes = set(filter(pattern.matches_class, {type(module) for _, module in modules}))
    return {n for n, module in modules if type(module) in classes or pattern.matches_name(n)}


def _problem(
    pattern: Pattern, found: set[str], modules: _Modules, tensors: Collection[str], noun: str
) -> str | None:
    if not found:
        names = [*(name for name, _ in modules), *tensors]
        classes = {type(module) for _, module in modules}
        return f"{pattern.text!r} matches no {noun}.{pattern.suggestion(names, classes)}"
    if missing := list(itertools.islice(pattern.missing(found), 4)):
        shown = ", ".join(missing[:3]) + (" and more" if missing[3:] else "")
        return (
            f"{pattern.text!r} lists what does not exist: {shown}. "
            "List only indices that exist, or write '{*}'."
        )
    return None
