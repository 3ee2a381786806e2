"""Find the config from which a model's class builds this model again.

A config is compared by building its class on the meta device. If the model was cut or resized, the
fields that state the old size are tried with the new one.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.messages import listed
from shardinit.model import is_extra_state, is_under, join, named_modules, state_dict_tensors
from shardinit.saving.folders import OR_STATE_DICT, TiedTensors

Shapes = Mapping[str, tuple[int, ...]]
Fields = Mapping[str, Any]
"""A config's values, by dotted name."""

_MAX_RESIZES = 6

logger = logging.getLogger("shardinit")


class _Resize(NamedTuple):
    old: int
    new: int
    list_name: str | None = None  # if the size is the length of a list of modules


@dataclass(frozen=True)
class Rebuilt:
    """What a config builds, on the meta device, and how that differs from the model."""

    module: Any
    shapes: Shapes
    missing: list[str]  # from the model
    unplaced: list[str]
    misshapen: list[str]

    @property
    def faults(self) -> int:
        return len(self.missing) + len(self.unplaced) + len(self.misshapen)

    @staticmethod
    def of(module: nn.Module, shapes: Shapes, optional: Iterable[str] = ()) -> "Rebuilt":
        """Compare `module` with a model of `shapes`, which may lack the `optional` names."""
        built = {name: tuple(t.shape) for name, t in state_dict_tensors(module).items()}
        given = {*shapes, *optional}
        return Rebuilt(
            module,
            built,
            missing=[name for name in built if name not in given],
            unplaced=[name for name in shapes if name not in built],
            misshapen=[name for name in shapes if built.get(name, shapes[name]) != shapes[name]],
        )


def shapes_of(tied: TiedTensors) -> Shapes:
    return {t.key: t.shape for names in tied for t in names if not is_extra_state(t.key)}


def list_lengths(names: Iterable[str]) -> dict[str, int]:
    """Return how many modules with tensors each numbered list has, by the list's name."""
    indices: dict[str, set[str]] = {}
    for parts in (name.split(".") for name in names):
        for depth, part in enumerate(parts):
            if part.isdigit():
                indices.setdefault(".".join(parts[:depth]), set()).add(part)
    return {name: len(found) for name, found in indices.items()}


def fitted_config(
    model: nn.Module,
    shapes: Shapes,
    fields: Fields,
    rebuild: Callable[[Fields], Rebuilt],
    spell: Callable[[str, Any], str],
) -> tuple[Fields, Rebuilt]:
    """Return the changes with which the config builds this model, and what it then builds.

    Args:
        model: The model without wrappers, or one of its pipeline stages.
        shapes: The state dict of the whole model.
        fields: The model's config.
        rebuild: Builds the class from the saved config, with some fields changed.
        spell: Returns the code that sets a field, for the error.

    Raises:
        CheckpointError: If no changes do, or it is not certain that they keep the model's meaning.
    """
    first = best = rebuild({})
    changes: dict[str, Any] = {}
    resizes: list[_Resize] = []
    while best.faults and len(resizes) < _MAX_RESIZES:
        if (resize := _next_resize(model, shapes, best)) is None:
            break
        trials = []
        for trial in _candidates({**fields, **changes}, resize):
            try:
                trials.append((rebuild(changes | trial), trial))
            except Exception as error:  # from the class, which need not take every size
                logger.debug("The config does not build with %s: %r", trial, error)
        trials.sort(key=lambda each: each[0].faults)
        if not trials or trials[0][0].faults >= best.faults:
            break
        best, trial = trials[0]
        changes |= trial
        resizes.append(resize)
    if not first.faults:
        return {}, first
    steps = "; ".join(itertools.starmap(spell, changes.items()))
    if best.faults:
        advice = _advice(model, shapes, fields, best)
    elif doubts := _changed_attributes(model, first.module, best.module, resizes):
        advice = f"If it is right to reopen with other values for {listed(doubts, limit=3)}, run: "
        advice += f"{steps}."
    else:
        logger.info("The saved config follows the model's own sizes: %s", steps)
        return changes, best
    raise CheckpointError(
        f"The folder would not reopen as this model. From its config, {type(model).__name__} "
        f"{_described(first, shapes)}.\n{advice} {OR_STATE_DICT}"
    )


def _next_resize(model: nn.Module, shapes: Shapes, built: Rebuilt) -> _Resize | None:
    """Return a size in which the model differs. A pipeline stage is no shorter list."""
    modules, theirs = dict(named_modules(model)), list_lengths(built.shapes)
    for name, length in list_lengths(shapes).items():
        layers = modules.get(name)
        is_whole = isinstance(layers, nn.ModuleList | nn.Sequential) and len(layers) == length
        if is_whole and theirs.get(name, length) != length:
            return _Resize(theirs[name], length, name)
    pairs = (zip(built.shapes[name], shapes[name], strict=False) for name in built.misshapen)
    return next((_Resize(old, new) for pair in pairs for old, new in pair if old != new), None)


def _candidates(fields: Fields, resize: _Resize) -> Iterable[dict[str, Any]]:
    """Yield a change for each field that has the old size. Lists by layer follow a depth."""
    for name, value in fields.items():
        if type(value) is int and value == resize.old:
            yield {name: resize.new} | {
                other: [*items, *items[-1:] * resize.new][: resize.new]
                for other, items in (fields.items() if resize.list_name is not None else ())
                if isinstance(items, list | tuple) and len(items) == resize.old
                if other.rpartition(".")[0] == name.rpartition(".")[0]
                if any(word in other.rpartition(".")[2] for word in ("layer", "block"))
            }


def _changed_attributes(
    model: nn.Module, before: nn.Module, after: nn.Module, resizes: list[_Resize]
) -> list[str]:
    """Return the settings of modules that the new config would alter, such as a layer's window."""
    lists = {resize.list_name for resize in resizes if resize.list_name is not None}
    sizes = {(resize.old, resize.new) for resize in resizes if resize.list_name is None}
    old, new = _settings(before), _settings(after)
    return [
        name
        for name, value in _settings(model).items()
        if new.get(name, value) != value and (value, new[name]) not in sizes
        if old.get(name) == value or is_under(name, lists)
    ]


def _settings(model: nn.Module) -> dict[str, object]:
    """Return the modules' public numbers and strings, without the switches of training."""
    return {
        join(path, name): value
        for path, module in named_modules(model)
        for name, value in vars(module).items()
        if isinstance(value, int | float | str | None) and not name.startswith("_")
        if name not in ("training", "gradient_checkpointing", "name_or_path")
    }


def _described(built: Rebuilt, shapes: Shapes) -> str:
    other = [f"{name} as {built.shapes[name]}, not {shapes[name]}" for name in built.misshapen]
    kinds = {"also builds": built.missing, "has no place for": built.unplaced, "builds": other}
    return ", and ".join(f"{how} {listed(names, '; ', 3)}" for how, names in kinds.items() if names)


def _advice(model: nn.Module, shapes: Shapes, fields: Fields, built: Rebuilt) -> str:
    if resize := _next_resize(model, shapes, built):
        related = [
            name
            for name, value in fields.items()
            if type(value) is int and value > 1 and not name.endswith("_id")
            if not resize.old % value and not value * resize.new % resize.old
        ]
        hint = f", such as {listed(related)}" if related else ""
        return f"Set the config's fields for the size {resize.old}, now {resize.new}{hint}."
    if built.unplaced:
        return (
            "Make the config or a subclass build what you added. Merge adapters and remove "
            "parametrisations first."
        )
    return (
        "Put back what you removed, or make the config or a subclass leave it out. In a pipeline, "
        "pass every stage, with the names that it has in the whole model."
    )
