"""Where a model holds each parameter, and which unit must own it."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from torch import nn

from shardinit.names import named_modules, parents


@dataclass(frozen=True)
class Slot:
    """One place that holds a parameter. A tied parameter has several."""

    path: str  # of the module
    module: nn.Module
    name: str


Slots = dict[nn.Parameter, list[Slot]]


def slots_of(model: nn.Module) -> Slots:
    slots: Slots = {}
    for path, module in named_modules(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                slots.setdefault(parameter, []).append(Slot(path, module, name))
    return slots


def replace(slots: Iterable[Slot], parameter: nn.Parameter) -> None:
    for slot in slots:
        setattr(slot.module, slot.name, parameter)


def units_above(
    model: nn.Module, slots: Slots, units: Collection[nn.Module]
) -> dict[nn.Parameter, list[list[nn.Module]]]:
    """For each slot of each parameter, the units around it: nearest first, `model` last."""
    inner = set(units) - {model}
    at = {name: module for name, module in named_modules(model) if module in inner}

    def chain(path: str) -> list[nn.Module]:
        return [*(at[name] for name in (path, *parents(path)) if name in at), model]

    return {parameter: [chain(slot.path) for slot in held] for parameter, held in slots.items()}


def owner(chains: list[list[nn.Module]]) -> nn.Module:
    """The nearest unit that is around every slot, and so is gathered whenever one is read."""
    return next(unit for unit in chains[0] if all(unit in chain for chain in chains))
