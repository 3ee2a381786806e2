"""The one list of a model's tensors and ties: parameters, buffers and plain attributes."""

from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Final, Literal, NamedTuple

from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from shardinit._torch import (
    APPLY_ATTRIBUTE,
    EXTRA_STATE_KEY,
    buffer_dict,
    non_persistent_buffers,
    parameter_dict,
)
from shardinit.model.paths import canonical, join, named_modules, wraps_its_module

Kind = Literal["parameter", "buffer", "attribute"]

# What `defer` keeps on a module.
RECIPES_ATTRIBUTE = "_shardinit_recipes"
UNREACHABLE_ATTRIBUTE = "_shardinit_hidden"
NAMES_ATTRIBUTE = "_shardinit_names"
BUILT_ATTRIBUTE = "_shardinit_built"
_GLOBAL_NAMES = "_shardinit_global_names"
OUR_ATTRIBUTES = {
    BUILT_ATTRIBUTE,
    RECIPES_ATTRIBUTE,
    UNREACHABLE_ATTRIBUTE,
    NAMES_ATTRIBUTE,
    APPLY_ATTRIBUTE,
}
_NOT_ATTRIBUTES = {*vars(nn.Module()), *OUR_ATTRIBUTES, _GLOBAL_NAMES}
PICKLED_SUFFIX = ".pickle"  # of the key of extra state that is saved as the bytes of its pickle
_SCALARS = {int, float, bool, str, type(None)}
_DEPTH = 4

SHARD_DESCRIBERS: list[Callable[[nn.Module], None]] = []
"""Each marks the plain shards of one framework in a model, and gives their global names.

It may be called many times, and on any model. It must make no collective.
"""


class Slot(NamedTuple):
    """One place where a module keeps a tensor, and the tensor that was there when it was listed."""

    module_name: str  # canonical, from the model's root
    module: nn.Module
    path: str  # from the module: "weight", or for an attribute "cache.0"
    kind: Kind
    tensor: Tensor

    @property
    def name(self) -> str:
        """Its name in the whole model, of which this rank may hold a part under other names."""
        return self.global_name or self.local_name

    @property
    def local_name(self) -> str:
        return join(self.module_name, self.path)

    @property
    def global_name(self) -> str | None:
        """The name that `set_global_name` gave it."""
        names = self.module.__dict__.get(_GLOBAL_NAMES)
        return names.get(self.path) if names else None

    @property
    def is_persistent(self) -> bool:
        """Whether it belongs in the state dict."""
        return self.kind != "attribute" and self.path not in non_persistent_buffers(self.module)

    @property
    def is_second_reference(self) -> bool:
        """Whether it is a parameter in a plain attribute, as in an RNN. Sharding outdates those."""
        return self.kind == "attribute" and isinstance(self.tensor, nn.Parameter)

    @property
    def in_object(self) -> bool:
        """Whether an object such as a scheduler holds it, and not only lists, dicts or modules."""
        value: object = vars(self.module) if self.kind == "attribute" else self.tensor
        for part in self.path.split("."):
            if isinstance(value, list | tuple):
                value = value[int(part)]
            elif isinstance(value, dict):
                value = value.get(int(part) if part.isdigit() and part not in value else part)
            else:
                return not isinstance(value, nn.Module | Tensor | None)
        return False

    def get(self) -> Tensor:
        """Return the parameter or buffer that is here now. For an attribute, `tensor`."""
        return self.tensor if self.kind == "attribute" else self._holder()[self.path]

    def put(self, tensor: Tensor) -> None:
        """Replace this parameter or buffer, unseen by hooks."""
        self._holder()[self.path] = tensor

    def _holder(self) -> dict[str, Tensor]:
        return (parameter_dict if self.kind == "parameter" else buffer_dict)(self.module)


class ModelTensor:
    """One tensor, and every slot that it is tied into. It goes by the first."""

    __slots__ = ("name", "slots", "tensor")

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots: Final = tuple(slots)
        self.name: Final = self.slots[0].name
        self.tensor: Final = self.slots[0].tensor

    @property
    def names(self) -> tuple[str, ...]:
        if len(self.slots) == 1:
            return (self.name,)
        return tuple(dict.fromkeys(slot.name for slot in self.slots))

    @property
    def is_persistent(self) -> bool:
        return any(slot.is_persistent for slot in self.slots)


def describe_shards(model: nn.Module) -> None:
    """Let the model's framework mark its plain shards and name them. Every job starts with this."""
    for describe in SHARD_DESCRIBERS:
        describe(model)


def set_global_name(module: nn.Module, path: str, name: str) -> None:
    """Make `name` stand for an entry of the module's own state dict, in every job."""
    vars(module).setdefault(_GLOBAL_NAMES, {})[path] = name


def global_names(model: nn.Module) -> dict[str, str]:
    """Return what `set_global_name` has set in `model`, by canonical local name."""
    if not any(_GLOBAL_NAMES in vars(module) for module in model.modules()):
        return {}
    return {
        join(prefix, path): name
        for prefix, module in named_modules(model)
        for path, name in vars(module).get(_GLOBAL_NAMES, {}).items()
    }


def slots(model: nn.Module) -> list[Slot]:
    """Return parameters, then buffers, each in torch's order, then attributes. Ties are repeated.

    Draws are named in this order, so it must never change.
    """
    skipped: set[int] = set()
    found: dict[Kind, list[Slot]] = {"parameter": [], "buffer": [], "attribute": []}
    for name, module in named_modules(model):
        for slot in own_slots(module, name):
            found[slot.kind].append(slot)
        if not has_only_scalars(module):
            skipped = skipped or set(map(id, model.modules()))
            found["attribute"] += _attribute_slots(module, name, skipped)
    return [*found["parameter"], *found["buffer"], *found["attribute"]]


def own_slots(module: nn.Module, name: str = "") -> Iterator[Slot]:
    """Yield the parameters and buffers of `module` itself."""
    for path, parameter in parameter_dict(module).items():
        if parameter is not None:
            yield Slot(name, module, path, "parameter", parameter)
    for path, buffer in buffer_dict(module).items():
        if buffer is not None:
            yield Slot(name, module, path, "buffer", buffer)


def registered_slots(model: nn.Module) -> list[Slot]:
    """Return the parameters and buffers, module by module as in a state dict."""
    return [slot for name, module in named_modules(model) for slot in own_slots(module, name)]


def parameter_slots(model: nn.Module) -> dict[Tensor, list[Slot]]:
    tied = ties(slot for slot in registered_slots(model) if slot.kind == "parameter")
    return {group[0].tensor: group for group in tied}


def persistent_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the model's state dict by canonical name, without running its hooks."""
    return {slot.name: slot.tensor for slot in registered_slots(model) if slot.is_persistent}


def state_dict_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of `canonical_state_dict`, without what `get_extra_state` gives."""
    return {
        name: value
        for name, value in canonical_state_dict(model).items()
        if isinstance(value, Tensor) and not is_extra_state(name)
    }


def is_extra_state(key: str) -> bool:
    """Return whether `key` names the result of a module's `get_extra_state`, or its pickle."""
    return key.removesuffix(PICKLED_SUFFIX).rpartition(".")[2] == EXTRA_STATE_KEY


def canonical_state_dict(model: nn.Module) -> dict[str, object]:
    """Return `model.state_dict()`, with its keys as without wrappers, or their global names.

    Going through `state_dict` makes FSDP2 reshard, and TorchRec hand out its `ShardedTensor`s.
    """
    data_parallel = [
        canonical(path)
        for path, module in model.named_modules(remove_duplicate=False)
        if wraps_its_module(module)
    ]
    state: dict[str, object] = {}
    renamed = global_names(model)
    for key, value in model.state_dict(keep_vars=True).items():
        name = canonical(key)
        for path in reversed(data_parallel):  # Inner ones first: their paths name the outer ones.
            if name.startswith(prefix := join(path, "module.")):
                name = join(path, name.removeprefix(prefix))
        state[renamed.get(name, name)] = value
    return state


def has_only_scalars(module: nn.Module) -> bool:
    """Return whether the attributes that the user set on `module` are all numbers or strings."""
    attributes = vars(module)
    return _SCALARS.issuperset(map(type, map(attributes.get, attributes.keys() - _NOT_ATTRIBUTES)))


def _attribute_slots(module: nn.Module, name: str, skipped: set[int]) -> Iterator[Slot]:
    for attribute, value in vars(module).items():
        if attribute not in _NOT_ATTRIBUTES and type(value) not in _SCALARS:
            for path, tensor in _tensors_in(value, attribute, skipped, _DEPTH):
                yield Slot(name, module, path, "attribute", tensor)


def _tensors_in(
    value: object, path: str, skipped: set[int], depth: int
) -> list[tuple[str, Tensor]]:
    """Return the tensors that can be reached from `value` in `depth` steps, with their paths.

    `skipped` holds the ids of registered modules, and of objects known to hold no tensor.
    """
    if isinstance(value, Tensor):
        return [(path, value)]
    if type(value) in _SCALARS or id(value) in skipped or depth == 0:
        return []
    found = [
        pair
        for key, item in _items(value)
        for pair in _tensors_in(item, f"{path}.{key}", skipped, depth - 1)
    ]
    if not found and depth == _DEPTH:
        skipped.add(id(value))
    return found


def _items(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, dict):
        for number, (key, item) in enumerate(value.items()):
            yield key if isinstance(key, str | int) else number, item  # a repr may hold an address
    elif isinstance(value, nn.Module):
        # One with recipes of its own is not hidden here, but registered elsewhere: a parent, say.
        if not any(RECIPES_ATTRIBUTE in vars(module) for module in value.modules()):
            yield from (*value.named_parameters(), *value.named_buffers())
    elif isinstance(value, Distribution | Transform) or not (
        isinstance(value, type | ModuleType) or type(value).__module__.startswith("torch.")
    ):
        yield from getattr(value, "__dict__", {}).items()


def ties(found: Iterable[Slot]) -> list[list[Slot]]:
    """Return the slots of each tensor, in the order of its first."""
    groups: dict[int, list[Slot]] = {}
    for slot in found:
        groups.setdefault(id(slot.tensor), []).append(slot)
    return list(groups.values())
