"""The tensors that `materialize` has to fill, and what it fills each with."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from shardinit._torch import is_meta, is_wrapper, own_class
from shardinit.deferred import check_all_reachable, recipes_on, was_emptied
from shardinit.errors import RecordingError, UninitializedError
from shardinit.layout import can_be_deferred, has_no_values
from shardinit.model import ModelTensor, Slot, slots, ties
from shardinit.recipe import Recipe


class ChosenRecipe(NamedTuple):
    """The recipe that a plan has chosen for one tensor, and how to replay it."""

    kind: str  # constructor, init, rule or checkpoint
    recipe: Recipe
    seed: int | None
    max_scratch_bytes: int


def meta_tensors(model: nn.Module) -> list[ModelTensor]:
    """Return every meta tensor of `model`: parameters, then buffers, then plain attributes."""
    found = slots(model)
    check_not_emptied(found)
    check_all_reachable(model, found)
    targets = [ModelTensor(tied) for tied in ties(filter(_needs_values, found))]
    first_of_each_class = {type(target.tensor): target for target in reversed(targets)}
    for target in first_of_each_class.values():
        tensor = target.tensor
        kind: Any = own_class(tensor)
        if is_lazy(tensor):
            raise RecordingError(
                f"{target.name} is lazy, and has no shape. Call the model in defer."
            )
        if (
            kind.to is not Tensor.to
            and any("quantize" in name for name in vars(kind))
            and not is_wrapper(tensor)
        ):
            raise RecordingError(
                f"{target.name} is a {kind.__name__} of {kind.__module__.partition('.')[0]}, which "
                "quantises as it moves to a device, and materialize moves nothing. Quantise inside "
                "defer with from_pretrained(quantization_config=...), or with torchao's to_nf4."
            )
    return targets


def check_not_emptied(found: list[Slot]) -> None:
    if emptied := [slot.name for slot in found if was_emptied(slot)]:
        raise UninitializedError(
            f"to_empty gave memory, and no values, to {', '.join(emptied)}. Leave to_empty out: "
            "materialize allocates, and takes device=."
        )


def _needs_values(slot: Slot) -> bool:
    if slot.is_second_reference:
        # It counts only if defer found it nowhere else, as in a module that is kept in a list.
        return slot.tensor.is_meta and slot.path in recipes_on(slot.module)
    if slot.kind == "attribute" and not can_be_deferred(slot.tensor) and has_no_values(slot.tensor):
        raise RecordingError(
            f"{slot.name} is a sharded meta tensor in a plain attribute, which cannot be filled. "
            "Register it as a parameter or a buffer."
        )
    return is_meta(slot.tensor)
