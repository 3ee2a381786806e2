"""The tensors that `materialize` has to fill."""

from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from shardinit._torch import is_wrapper, local_tensor
from shardinit.deferred import check_all_reachable, recipes_on, was_emptied
from shardinit.errors import RecordingError, UninitializedError
from shardinit.model import ModelTensor, Slot, slots, ties


def meta_tensors(model: nn.Module) -> list[ModelTensor]:
    """Every meta tensor of `model`: parameters, then buffers, then plain attributes."""
    found = slots(model)
    if emptied := [slot.name for slot in found if was_emptied(slot)]:
        raise UninitializedError(
            f"to_empty gave memory, and no values, to {', '.join(emptied)}. Leave to_empty out: "
            "materialize allocates, and takes device=."
        )
    check_all_reachable(model, found)
    targets = [ModelTensor(tuple(tied)) for tied in ties(filter(_needs_values, found))]
    for target in targets:
        tensor = target.tensor
        local = local_tensor(tensor) if isinstance(tensor, DTensor) else tensor
        if is_lazy(local) or is_wrapper(local):
            raise RecordingError(
                f"{target.name} is a {type(local).__name__}, which materialize cannot fill. "
                "Materialize plain tensors or DTensors, and convert them afterwards."
            )
    return targets


def _needs_values(slot: Slot) -> bool:
    if slot.is_second_reference:
        # It counts only if defer found it nowhere else, as in a module that is kept in a list.
        return slot.tensor.is_meta and slot.path in recipes_on(slot.module)
    return slot.tensor.is_meta
