"""The tensors that `materialize` has to fill."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from shardinit.errors import RecordingError, UninitializedError
from shardinit.recipe.hidden import check_none_hidden
from shardinit.recipe.ledger import ledger_of, was_emptied
from shardinit.recipe.slots import Kind, Slot, slots, ties
from shardinit.recipe.torch_internals import is_wrapper
from shardinit.weights.torch_internals import local_of


@dataclass(frozen=True, eq=False)
class Target:
    """One meta tensor, and every slot that it is tied into."""

    slots: tuple[Slot, ...]

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(slot.name for slot in self.slots))

    @property
    def tensor(self) -> Tensor:
        return self.slots[0].tensor

    @property
    def kind(self) -> Kind:
        return self.slots[0].kind

    @property
    def persistent(self) -> bool:
        """Whether it belongs in the state dict."""
        return any(
            slot.kind != "attribute" and slot.path not in slot.module._non_persistent_buffers_set
            for slot in self.slots
        )


def find_targets(model: nn.Module) -> list[Target]:
    """Every meta tensor of `model`: parameters, then buffers, then plain attributes."""
    found = slots(model)
    if emptied := [slot.name for slot in found if was_emptied(slot)]:
        raise UninitializedError(
            f"to_empty gave memory, and no values, to {', '.join(emptied)}. Leave to_empty out: "
            "materialize allocates, and takes device=."
        )
    check_none_hidden(model, found)
    targets = [Target(tuple(tied)) for tied in ties(filter(_needs_values, found))]
    for target in targets:
        tensor = target.tensor
        local = local_of(tensor) if isinstance(tensor, DTensor) else tensor
        if is_lazy(local) or is_wrapper(local):
            raise RecordingError(
                f"{target.name} is a {type(local).__name__}, which materialize cannot fill. "
                "Materialize plain tensors or DTensors, and convert them afterwards."
            )
    return targets


def _needs_values(slot: Slot) -> bool:
    if slot.kind == "attribute" and isinstance(slot.tensor, nn.Parameter):
        # Unless defer saw it alone, it is a second reference, which sharding may have outdated.
        return slot.tensor.is_meta and slot.path in ledger_of(slot.module)
    return slot.tensor.is_meta
