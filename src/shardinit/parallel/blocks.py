"""Recognise the parts of a model by their structure: repeated blocks, norms and routers."""

import re
from collections import Counter
from collections.abc import Container, Iterator

from torch import nn

from shardinit._torch import child_dict
from shardinit.model import join, named_modules
from shardinit.parallel.runtime import has_forward

_NORM = re.compile(r"norm(?!al)", re.IGNORECASE)
_ROUTER = re.compile(r"(Router|Gate|Gating)$")
_ROUTER_NAMES = {"gate", "router"}
_LISTED_EXPERT = re.compile(r"(^|[._])experts\.(\w*_)?[0-9]+(\.|$)", re.IGNORECASE)


def is_norm(module: nn.Module) -> bool:
    """Tell a norm by its class's name, since every model family has norm classes of its own."""
    return any(_NORM.search(cls.__name__) for cls in type(module).__mro__)


def is_listed_expert(name: str) -> bool:
    """Return whether the module is an entry of a list of experts, or lies in one."""
    return _LISTED_EXPERT.search(name) is not None


def is_norm_or_router(name: str, module: nn.Module) -> bool:
    if not has_forward(module):
        return False
    if _ROUTER.search(type(module).__name__) or name.rpartition(".")[2] in _ROUTER_NAMES:
        return has_parameters(module)
    return is_norm(module) and has_parameters(module, recurse=False)


def repeated_blocks(model: nn.Module, optional: Container[str]) -> list[str]:
    """Return the names of the outermost repeated blocks that neither are nor lie in `optional`."""
    modules = dict(named_modules(model))
    children: dict[str, list[str]] = {name: [] for name in modules}
    for name in filter(None, modules):
        children[name.rpartition(".")[0]].append(name.rpartition(".")[2])

    def search(name: str) -> Iterator[str]:
        parts = {part: modules[join(name, part)] for part in children[name]}
        blocks = _blocks_among(modules[name], parts)
        for part in parts:
            if (child := join(name, part)) not in optional:
                yield from [child] if part in blocks else search(child)

    return list(search(""))


def _blocks_among(container: nn.Module, parts: dict[str, nn.Module]) -> set[str]:
    is_list = isinstance(container, nn.ModuleList) or all(part.isdigit() for part in parts)
    if not is_list and not isinstance(container, nn.Sequential | nn.ModuleDict):
        return set()
    candidates = {part: module for part, module in parts.items() if _can_be_block(module)}
    counts = Counter(type(module) for module in candidates.values())
    # A list may mix kinds of layer, and a pipeline stage may keep only one.
    holds_layers = is_list and not isinstance(container, nn.Sequential)
    return {
        part
        for part, module in candidates.items()
        if counts[type(module)] > 1 or (holds_layers and any(True for _ in module.children()))
    }


def _can_be_block(module: nn.Module) -> bool:
    return has_forward(module) and has_parameters(module) and not is_read_without_call(module)


def is_read_without_call(module: nn.Module) -> bool:
    """Return whether this is an embedding or a norm, whose weights a model often reads itself."""
    return isinstance(module, nn.Embedding) or (is_norm(module) and not child_dict(module))


def has_parameters(module: nn.Module, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None
