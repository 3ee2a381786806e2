"""The names that a module has held since `defer` built it, including those that were cut later.

They tell the keys of another pipeline stage from those of another architecture.
"""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from shardinit._torch import buffer_dict, parameter_dict
from shardinit.model import BUILT_ATTRIBUTE

PartDraws = dict[object, int]
"""What rules drew for parts that were materialised one by one, each with its record's id."""


@dataclass(eq=False, slots=True)
class Built:
    """The record of one module. It holds names, and keeps no module or tensor alive."""

    tensors: frozenset[str] = frozenset()  # its own, when it was last given to a parent
    children: dict[str, tuple["Built", ...]] = field(default_factory=dict)  # all that had a name
    child_names: set[str] = field(default_factory=set)
    first_name: str | None = None  # in its first parent
    sibling_names: set[str] | None = None  # that parent's `child_names`
    part_draws: PartDraws = field(default_factory=dict)  # one for all the parts of a model

    def __deepcopy__(self, memo: dict[int, Any]) -> "Built":
        return replace(
            self,
            children=dict(self.children),
            child_names=set(self.child_names),
            part_draws=memo.setdefault(id(self.part_draws), {}),
        )


# A deferred module carries its record, so that copies get it. `materialize` leaves no attribute.
_MATERIALIZED: WeakKeyDictionary[nn.Module, Built] = WeakKeyDictionary()


def built_of(module: nn.Module) -> Built | None:
    """None for a module that `defer` did not build."""
    return vars(module).get(BUILT_ATTRIBUTE) or _MATERIALIZED.get(module)


def note_child(parent: nn.Module, name: str, child: nn.Module, part_draws: PartDraws) -> None:
    """Note that `parent` holds `child` under `name`, in the recording that has `part_draws`."""
    above, own = _record(parent), _record(child)
    held = (*parameter_dict(child).items(), *buffer_dict(child).items())
    own.tensors = frozenset(path for path, tensor in held if tensor is not None)
    if own.first_name is None:
        own.first_name, own.sibling_names = name, above.child_names
        own.part_draws = part_draws
    above.children[name] = (*above.children.get(name, ()), own)
    above.child_names.add(name)


def detach_record(module: nn.Module) -> None:
    """Take the record off `module`, and keep it for later loads."""
    if (built := vars(module).pop(BUILT_ATTRIBUTE, None)) is not None:
        _MATERIALIZED[module] = built


def _record(module: nn.Module) -> Built:
    built = vars(module)[BUILT_ATTRIBUTE] = built_of(module) or Built()
    return built
