"""Canonical names: the dotted names that a model would have with no wrapper in it."""

import re
from collections.abc import Callable, Container, Iterator

from torch import nn

from shardinit._torch import WRAPPER_ATTRIBUTES, child_dict

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_IN_DATA_PARALLEL = {*WRAPPER_ATTRIBUTES, "module"}
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")

MODULE_WRAPPERS: list[Callable[[nn.Module], bool]] = []
"""For each library: whether this is its wrapper, which holds the model as `module`, as DDP does."""


def wraps_its_module(module: nn.Module) -> bool:
    """Return whether the child called `module` takes this module's place in canonical names."""
    return "module" in child_dict(module) and (
        isinstance(module, _DATA_PARALLEL) or any(wraps(module) for wraps in MODULE_WRAPPERS)
    )


def canonical(name: str) -> str:
    """Return `name` without the parts that wrappers add, except DDP's `module`, a common name."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES)


def join(prefix: str, name: str) -> str:
    """Return the dotted name of `name` under `prefix`. The root's name is empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name


def without_indices(name: str) -> str:
    """Return `name` with `{*}` for each index, so that it is the same for repeated layers."""
    return _INDEX.sub("{*}", name)


def parents(name: str) -> Iterator[str]:
    """Yield the names of the modules above `name`, nearest first, ending with the root's."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def is_under(name: str, names: Container[str]) -> bool:
    """Return whether `name` is one of `names`, or lies below one."""
    return name in names or any(parent in names for parent in parents(name))


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Return every module with its canonical name, in torch's order, once for each path to it.

    A wrapper comes just before the module that it wraps, under the same name.
    """
    found = [("", model)]
    _walk("", model, set(), found)
    return found


def remove_wrappers_(model: nn.Module) -> nn.Module:
    """Put each wrapped module in its wrapper's place, so that its name is the canonical one."""
    modules = dict(named_modules(model))  # the innermost of a name comes last
    for name, module in list(modules.items())[1:]:
        parent, _, part = name.rpartition(".")
        if (children := child_dict(modules[parent]))[part] is not module:
            children[part] = module
    return modules[""]


def _walk(
    name: str, module: nn.Module, above: set[int], found: list[tuple[str, nn.Module]]
) -> None:
    above.add(id(module))
    prefix = f"{name}." if name else ""
    wrapped = _IN_DATA_PARALLEL if wraps_its_module(module) else WRAPPER_ATTRIBUTES
    for part, child in child_dict(module).items():
        if child is not None and id(child) not in above:  # a child may refer back to its parent
            path = name if part in wrapped else prefix + part
            found.append((path, child))
            if child_dict(child):
                _walk(path, child, above, found)
    above.remove(id(module))
