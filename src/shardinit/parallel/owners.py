"""Find the FSDP2 unit that must own each parameter."""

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
    """Return the units around each slot of each parameter: nearest first, `model` last."""
    inner = set(units) - {model}
    at = {name: module for name, module in named_modules(model) if module in inner}

    def chain(path: str) -> list[nn.Module]:
        return [*(at[name] for name in (path, *parents(path)) if name in at), model]

    return {
        parameter: [chain(slot.module_name) for slot in held] for parameter, held in slots.items()
    }


def owner(chains: list[list[nn.Module]]) -> nn.Module:
    """Return the nearest unit around every slot, which is gathered whenever one is read."""
    return next(unit for unit in chains[0] if all(unit in chain for chain in chains))
