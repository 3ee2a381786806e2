"""Where a module keeps tensors: as parameters, as buffers, and in plain attributes."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Literal, NamedTuple

from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from shardinit.names import join, named_modules

Kind = Literal["parameter", "buffer", "attribute"]

LEDGER = "_shardinit_recipes"
HIDDEN = "_shardinit_hidden"
_NOT_ATTRIBUTES = {*vars(nn.Module()), LEDGER}
_SCALARS = {int, float, bool, str, type(None)}
_DEPTH = 4


class Slot(NamedTuple):
    name: str  # canonical, from the model's root
    module: nn.Module
    path: str  # from the module
    kind: Kind
    tensor: Tensor


def slots(model: nn.Module) -> list[Slot]:
    """Parameters, then buffers, each in torch's order, then attributes. Ties appear each time."""
    barren = set(map(id, model.modules()))
    found = [
        slot
        for name, module in named_modules(model)
        for slot in (*registered_slots(module, name), *_attribute_slots(module, name, barren))
    ]
    return [slot for kind in Kind.__args__ for slot in found if slot.kind == kind]  # type: ignore[attr-defined]


def registered_slots(module: nn.Module, name: str = "") -> Iterator[Slot]:
    for path, parameter in module._parameters.items():
        if parameter is not None:
            yield Slot(join(name, path), module, path, "parameter", parameter)
    for path, buffer in module._buffers.items():
        if buffer is not None:
            yield Slot(join(name, path), module, path, "buffer", buffer)


def _attribute_slots(module: nn.Module, name: str, barren: set[int]) -> Iterator[Slot]:
    for attribute, value in vars(module).items():
        if attribute not in _NOT_ATTRIBUTES:
            for path, tensor in _tensors_in(value, attribute, barren, _DEPTH):
                yield Slot(join(name, path), module, path, "attribute", tensor)


def _tensors_in(value: object, path: str, barren: set[int], depth: int) -> list[tuple[str, Tensor]]:
    """`barren` holds what to skip: registered modules, and what has no tensor, such as a config."""
    if isinstance(value, Tensor):
        return [(path, value)]
    if type(value) in _SCALARS or id(value) in barren or depth == 0:
        return []
    found = [
        pair
        for key, item in _items(value)
        for pair in _tensors_in(item, f"{path}.{key}", barren, depth - 1)
    ]
    if not found and depth == _DEPTH:
        barren.add(id(value))
    return found


def _items(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield key if isinstance(key, str | int) else number, item  # a repr may hold an address
    elif isinstance(value, nn.Module):
        # One with recipes of its own is not hidden here, but registered elsewhere: a parent, say.
        if not any(LEDGER in vars(module) for module in value.modules()):
            yield from (*value.named_parameters(), *value.named_buffers())
    elif isinstance(value, Distribution | Transform) or not (
        isinstance(value, type | ModuleType) or type(value).__module__.startswith("torch.")
    ):
        yield from getattr(value, "__dict__", {}).items()


def ties(found: Iterable[Slot]) -> list[list[Slot]]:
    """The slots of each tensor, in the order of its first."""
    groups: dict[int, list[Slot]] = {}
    for slot in found:
        groups.setdefault(id(slot.tensor), []).append(slot)
    return list(groups.values())
