"""Remember the names that modules had when `defer` built them, for the checks of a later load.

The names of parts that were cut tell the keys of another pipeline stage from those of another
architecture. The names of parts that moved, as in `layers = layers[1:]`, show that a checkpoint of
the unedited model has their keys, but for other modules.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from shardinit._torch import buffer_dict, child_dict, hearing_of_children, parameter_dict
from shardinit.model import BUILT_ATTRIBUTE, NAMES_ATTRIBUTE, join, named_modules
from shardinit.recording import is_recording

PartDraws = dict[object, int]
"""The draws that rules made for parts materialised one by one, each with its part's `id(Built)`."""


@dataclass(eq=False, slots=True)
class Built:
    """The record of one module. It holds names, and keeps no module or tensor alive."""

    tensors: frozenset[str] = frozenset()  # its own, when it was last given to a parent
    children: dict[str, tuple["Built", ...]] = field(default_factory=dict)  # each that had the name
    child_names: set[str] = field(default_factory=set)  # the keys of `children`, for them to share
    first_name: str | None = None  # in its first parent
    sibling_names: set[str] | None = None  # that parent's `child_names`
    part_draws: PartDraws = field(default_factory=dict)  # shared by all the parts of a model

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
    """Return the module's record, or None if `defer` did not build it."""
    return vars(module).get(BUILT_ATTRIBUTE) or _MATERIALIZED.get(module)


def detach_record(module: nn.Module) -> None:
    """Take the record off `module`, and keep it for later loads."""
    if (built := vars(module).pop(BUILT_ATTRIBUTE, None)) is not None:
        _MATERIALIZED[module] = built


@contextlib.contextmanager
def noting_names(roots: list[nn.Module]) -> Iterator[None]:
    """Note each child that a module gets in the block, and the names under `roots` at its end.

    The block may add to `roots`. A module keeps the name that it had after its first `defer`.
    """
    part_draws: PartDraws = {}

    def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and is_recording():
            _note_child(parent, name, child, part_draws)

    with hearing_of_children(note):
        yield
    for parent in (module for root in roots for module in root.modules()):
        for name, child in parent.named_children() if child_dict(parent) else ():
            if (built := built_of(parent)) and name not in built.children:
                _note_child(parent, name, child, part_draws)  # `insert` runs no hook
            vars(child).setdefault(NAMES_ATTRIBUTE, name)


def earlier_names(model: nn.Module, *, since_built: bool) -> dict[str, str]:
    """Return the earlier canonical name of each module that has moved among its siblings.

    Moves count from the end of a module's first `defer`. With `since_built`, those inside it count
    too, although they may be a constructor's own.
    """
    modules = dict(named_modules(model))
    earlier = {"": ""}
    for name, module in list(modules.items())[1:]:
        parent, _, part = name.rpartition(".")
        built = built_of(module) if since_built else None
        old = (built and built.first_name) or vars(module).get(NAMES_ATTRIBUTE, part)
        successor = modules.get(join(parent, old))
        has_moved = successor is not None or (old.isdigit() and part.isdigit())
        earlier[name] = join(
            earlier[parent], old if has_moved and successor is not module else part
        )
    return {name: old for name, old in earlier.items() if name != old}


def _note_child(parent: nn.Module, name: str, child: nn.Module, part_draws: PartDraws) -> None:
    """Note that `parent` holds `child` under `name`, in the recording that has `part_draws`."""
    above, own = _record(parent), _record(child)
    held = (*parameter_dict(child).items(), *buffer_dict(child).items())
    own.tensors = frozenset(path for path, tensor in held if tensor is not None)
    if own.first_name is None:
        own.first_name, own.sibling_names = name, above.child_names
        own.part_draws = part_draws
    above.children[name] = (*above.children.get(name, ()), own)
    above.child_names.add(name)


def _record(module: nn.Module) -> Built:
    built = vars(module)[BUILT_ATTRIBUTE] = built_of(module) or Built()
    return built
