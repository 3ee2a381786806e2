"""Notice modules that an edit has moved, as `layers = layers[1:]` does.

A checkpoint of the unedited model then has their names, but for other modules.
"""

import contextlib
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch import nn

from shardinit._torch import child_dict, hearing_of_children
from shardinit.deferred.built import PartDraws, built_of, note_child
from shardinit.model import NAMES_ATTRIBUTE, join, named_modules
from shardinit.recording import is_recording


@contextlib.contextmanager
def noting_names(roots: list[nn.Module]) -> Iterator[None]:
    """Afterwards, each module under `roots`, which the block may add to, knows its early names.

    They are its names in its parent: at first, and when `defer` first returned.
    """
    first: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
    part_draws: PartDraws = {}

    def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and is_recording():
            first.setdefault(child, name)
            note_child(parent, name, child, part_draws)

    with hearing_of_children(note):
        yield
    for parent in (module for root in roots for module in root.modules()):
        for name, child in parent.named_children() if child_dict(parent) else ():
            if (built := built_of(parent)) and name not in built.children:
                note_child(parent, name, child, part_draws)  # `insert` runs no hook
            vars(child).setdefault(NAMES_ATTRIBUTE, (first.get(child, name), name))


def earlier_names(model: nn.Module, *, within_defer: bool) -> dict[str, str]:
    """The earlier canonical name of each module that has moved among its siblings.

    `within_defer` counts moves inside the first `defer` too, which may be a constructor's own.
    """
    modules = dict(named_modules(model))
    earlier = {"": ""}
    for name, module in list(modules.items())[1:]:
        parent, _, part = name.rpartition(".")
        first = (built.first_name if (built := built_of(module)) else None) or part
        old = vars(module).get(NAMES_ATTRIBUTE, (first, part))[0 if within_defer else 1]
        successor = modules.get(join(parent, old))
        has_moved = successor is not None or (old.isdigit() and part.isdigit())
        earlier[name] = join(
            earlier[parent], old if has_moved and successor is not module else part
        )
    return {name: old for name, old in earlier.items() if name != old}
