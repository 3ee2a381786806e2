"""Which of a model's tensors the checks can read."""

from collections.abc import Iterable

from torch import Tensor, nn

from shardinit._torch import has_own_data
from shardinit.layout import has_no_values, is_distributed, local_tensors
from shardinit.model import Slot, slots


def current_slots(model: nn.Module, saved: Iterable[Tensor]) -> list[Slot]:
    """Return the model's slots, without the references that sharding may have outdated.

    Sharding replaces each parameter, and a list such as an RNN's goes on holding the old one.
    So do TorchRec's records of a sharding, whose tables are among the `saved` tensors.
    """
    sharded = {parameter.shape for parameter in model.parameters() if is_distributed(parameter)}
    filled = {tensor.shape for tensor in saved if not has_no_values(tensor)}

    def is_outdated(slot: Slot) -> bool:
        if not slot.is_second_reference or nn.parameter.is_lazy(slot.tensor):
            return False
        shape = slot.tensor.shape
        return (shape in sharded and not _in_module(slot)) or (shape in filled and slot.in_object)

    return [slot for slot in slots(model) if not is_outdated(slot)]


def _in_module(slot: Slot) -> bool:
    """Return whether `slot` is in a module that a plain list or dict hides from sharding."""
    value: object = vars(slot.module)
    for part in slot.path.split("."):
        if isinstance(value, nn.Module):
            return True
        if isinstance(value, list | tuple):
            value = value[int(part)]
        else:
            items = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            value = {str(key): item for key, item in items.items()}.get(part)
    return False


def first_names(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return each tied tensor once, under the first of its names."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tensors:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def is_readable(tensor: Tensor) -> bool:
    """Return False for sparse and quantised tensors, and subclasses whose data is elsewhere."""
    return all(map(has_own_data, local_tensors(tensor)))
