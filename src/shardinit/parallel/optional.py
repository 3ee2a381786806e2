"""Find the modules that ranks may call differently: task heads, towers and experts.

These must not become units by default. Structure alone cannot tell a list of heads from a stack of
layers, so names and the source of the parent's `forward` decide. A module that is wrongly taken for
optional stays in the unit around it, which costs only memory: `shard` warns if that is much.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from shardinit.model import join, named_modules
from shardinit.parallel.blocks import has_parameters, is_listed_expert, is_read_without_call

_ALTERNATIVES = re.compile(
    r"(^|_)(heads|towers|experts|branches|adapters|classifiers|tasks?)(_|$)", re.IGNORECASE
)
_ALTERNATIVE_CLASS = re.compile(r"(Head|Tower|Expert|Branch)$")
_BRANCH = re.compile(
    r"tower|branch|head|expert|task|vision|visual|image|video|audio|speech", re.IGNORECASE
)
_LAYER_KEY = re.compile(r"(\w*(layer|block|stage)s?_?)?[0-9]+", re.IGNORECASE)
_LOOPS = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class _Use:
    """One mention of `self.<attribute>` in a forward."""

    is_conditional: bool = False
    is_in_loop: bool = False
    is_picked: bool = False  # indexed by a variable


def optional_modules(model: nn.Module) -> set[str]:
    """Return the names of the modules that some batches may skip, with all that is in them."""
    modules = dict(named_modules(model))
    children: dict[str, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in modules.items():
        if name:
            parent, _, part = name.rpartition(".")
            children[parent][part] = module
    found = set(filter(is_listed_expert, modules))
    for name, parts in children.items():
        parent, _, attribute = name.rpartition(".")
        owner = type(modules[parent]) if name else nn.Module
        if _holds_alternatives(modules[name], parts, owner, attribute):
            found.update(join(name, part) for part in parts)
        found.update(join(name, part) for part in parts if _is_branch(type(modules[name]), part))
    return found


def _holds_alternatives(
    container: nn.Module, parts: dict[str, nn.Module], owner: type, attribute: str
) -> bool:
    if len(parts) < 2 or not isinstance(container, nn.ModuleList | nn.ModuleDict | nn.Sequential):
        return False
    uses = _uses(owner).get(attribute, [])
    is_picked = any(use.is_picked for use in uses) and not any(use.is_in_loop for use in uses)
    if isinstance(container, nn.Sequential):  # any other mention may call it whole
        return is_picked and all(use.is_picked for use in uses)
    if is_picked:
        return True
    if not all(map(_LAYER_KEY.fullmatch, parts)):
        # As in nanoGPT, a dict may only group the embeddings, the list of layers and a norm.
        called = [m for m in parts.values() if has_parameters(m) and not is_read_without_call(m)]
        return not (len(called) == 1 and isinstance(called[0], nn.ModuleList))
    classes = (type(module).__name__ for module in parts.values())
    return bool(_ALTERNATIVES.search(attribute)) or all(map(_ALTERNATIVE_CLASS.search, classes))


def _is_branch(owner: type, attribute: str) -> bool:
    """Return whether this is a tower or a head that `forward` reaches only under a condition."""
    uses = _uses(owner).get(attribute) if _BRANCH.search(attribute) else None
    return bool(uses and all(use.is_conditional for use in uses))


@functools.lru_cache(maxsize=256)
def _uses(owner: type) -> dict[str, list[_Use]]:
    """Return each attribute's mentions in `forward` and in the methods that `forward` calls."""
    uses: dict[str, list[_Use]] = defaultdict(list)
    waiting, seen = [("forward", _Use())], set()
    while waiting:
        if (call := waiting.pop()) in seen:
            continue
        seen.add(call)
        for statement in _statements(owner, call[0]):
            for attribute, use in _mentions(statement, call[1]):
                uses[attribute].append(use)
                waiting.append((attribute, use))
    return dict(uses)


def _statements(owner: type, method: str) -> list[ast.stmt]:
    function = inspect.getattr_static(owner, method, None)
    if not inspect.isfunction(function) or function is vars(nn.Module).get(method):
        return []
    try:
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError):  # typed in a shell, or not whole once dedented
        return []


def _mentions(node: ast.AST, around: _Use) -> Iterator[tuple[str, _Use]]:
    match node:
        case ast.Subscript(ast.Attribute(ast.Name("self"), attribute), index):
            is_fixed = isinstance(index, ast.Slice | ast.Constant | ast.UnaryOp)
            yield attribute, _Use(around.is_conditional, around.is_in_loop, not is_fixed)
        case ast.Attribute(_, "device" | "dtype" | "config"):
            pass  # no call
        case ast.Attribute(ast.Name("self"), attribute):
            yield attribute, around
        case ast.If(test) | ast.IfExp(test) | ast.Match(test):
            inside = _Use(True, around.is_in_loop)
            for child in ast.iter_child_nodes(node):
                if child is not test:  # `self.tower is not None` is no call
                    yield from _mentions(child, inside)
        case _:
            inside = _Use(around.is_conditional, around.is_in_loop or isinstance(node, _LOOPS))
            for child in ast.iter_child_nodes(node):
                yield from _mentions(child, inside)
                if isinstance(child, ast.If) and isinstance(child.body[-1], ast.Return):
                    inside = _Use(True, inside.is_in_loop)
