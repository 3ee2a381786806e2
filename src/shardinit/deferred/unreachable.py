"""Find recorded tensors that a model holds where `materialize` would not look."""

import gc
import itertools
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, ModuleType

from torch import Tensor, nn

from shardinit._torch import SLOT_DICTS, is_wrapper, no_function_modes
from shardinit.deferred.values import TWIN_ATTRIBUTE
from shardinit.errors import RecordingError
from shardinit.model import (
    OUR_ATTRIBUTES,
    UNREACHABLE_ATTRIBUTE,
    Slot,
    has_only_scalars,
    join,
    named_modules,
)

# Each of these leads to the rest of the program.
_GLOBAL = (type, ModuleType, FrameType, logging.Logger)
_SCALARS = {bool, int, float, str, type(None)}
_CONTAINERS = {dict, OrderedDict, set}
_HOOKS_AND_CHILDREN = [name for name in vars(nn.Module()) if name not in ("training", *SLOT_DICTS)]


def note_unreachable(roots: Iterable[nn.Module], is_left_out: Callable[[Tensor], bool]) -> None:
    """Note the attributes that lead to such tensors. The user may still delete or replace them."""
    modules = [module for root in roots for module in root.modules()]
    seen = set(map(id, modules))
    for module in itertools.filterfalse(_is_bare, modules):
        attributes = [
            attribute
            for attribute, value in vars(module).items()
            if type(value) not in _SCALARS
            and (type(value) not in _CONTAINERS or value)  # most are torch's empty dicts of hooks
            and attribute not in OUR_ATTRIBUTES
            and (attribute not in SLOT_DICTS or _has_attributes(value.values()))
            and _leads_to(value, is_left_out, seen)
        ]
        if attributes:
            vars(module).setdefault(UNREACHABLE_ATTRIBUTE, []).extend(attributes)


def check_all_reachable(model: nn.Module, found: Iterable[Slot]) -> None:
    """Raise if such a tensor remains: it would stay on meta, and some ops read garbage from it."""
    noted = [(name, m) for name, m in named_modules(model) if UNREACHABLE_ATTRIBUTE in vars(m)]
    if not noted:
        return
    seen, known = set(map(id, model.modules())), {id(slot.tensor) for slot in found}

    def is_left_out(tensor: Tensor) -> bool:
        return id(tensor) not in known and not is_wrapper(tensor) and tensor.is_meta

    with no_function_modes():
        holders = [
            join(name, attribute)
            for name, module in noted
            for attribute in vars(module)[UNREACHABLE_ATTRIBUTE]
            if _leads_to(vars(module).get(attribute), is_left_out, seen)
        ]
    if holders:
        raise RecordingError(
            f"materialize cannot reach the tensors that are held by {', '.join(holders)}, "
            "as in a closure. Make them parameters, buffers or attributes of a module, or build "
            "them outside defer."
        )


def _is_bare(module: nn.Module) -> bool:
    """Return whether it has no hooks or children, and no object hangs on it or on its tensors."""
    attributes = vars(module)
    return (
        has_only_scalars(module)
        and not any(map(attributes.get, _HOOKS_AND_CHILDREN))
        and not any(_has_attributes(attributes.get(name, {}).values()) for name in SLOT_DICTS)
    )


def _has_attributes(tensors: Iterable[Tensor | None]) -> bool:
    """Parameters and buffers are reached, so only what hangs on them could be left out."""
    return any(tensor is not None and vars(tensor) for tensor in tensors)


def _leads_to(start: object, is_wanted: Callable[[Tensor], bool], seen: set[int]) -> bool:
    queue = [start]
    for value in queue:
        kind = type(value)
        if id(value) in seen or issubclass(kind, _GLOBAL):
            continue
        seen.add(id(value))
        if issubclass(kind, Tensor):
            assert isinstance(value, Tensor)
            if is_wanted(value):
                return True
            queue += (item for name, item in vars(value).items() if name != TWIN_ATTRIBUTE)
        elif kind is FunctionType:
            assert isinstance(value, FunctionType)
            queue += (value.__closure__, value.__defaults__, value.__kwdefaults__)
        else:
            queue += gc.get_referents(value)
    return False
