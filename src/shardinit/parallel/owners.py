"""Which unit must own each parameter. A unit is a module that `fully_shard` is applied to."""

from collections.abc import Collection, Iterable

from torch import Tensor, nn

from shardinit.model import Slot, named_modules, parents

Slots = dict[Tensor, list[Slot]]


def set_parameter(slots: Iterable[Slot], parameter: Tensor) -> None:
    for slot in slots:
        setattr(slot.module, slot.path, parameter)


def units_above(
    model: nn.Module, slots: Slots, units: Collection[nn.Module]
) -> dict[Tensor, list[list[nn.Module]]]:
    """For each slot of each parameter, the units around it: nearest first, `model` last."""
    inner = set(units) - {model}
    at = {name: module for name, module in named_modules(model) if module in inner}

    def chain(path: str) -> list[nn.Module]:
        return [*(at[name] for name in (path, *parents(path)) if name in at), model]

    return {
        parameter: [chain(slot.module_name) for slot in held] for parameter, held in slots.items()
    }


def owner(chains: list[list[nn.Module]]) -> nn.Module:
    """The nearest unit that is around every slot, and so is gathered whenever one is read."""
    return next(unit for unit in chains[0] if all(unit in chain for chain in chains))
