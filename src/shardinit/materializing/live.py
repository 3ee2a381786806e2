"""Tensors that have values already. A checkpoint or a rule overwrites them where they lie."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parameter import is_lazy

from shardinit._torch import has_own_data, is_meta, is_strided, is_wrapper
from shardinit.errors import RecordingError
from shardinit.layout import (
    StridedRegion,
    can_be_deferred,
    chunks,
    global_shape_of,
    has_no_values,
    layout_of,
    local_tensors,
)
from shardinit.messages import listed
from shardinit.model import ModelTensor, registered_slots, ties
from shardinit.recipe import Recipe, View, lazy_replay

_COMPARED_ELEMENTS = 2**20


def reshard(model: nn.Module) -> None:
    """Put FSDP2's shards back into the slots, where a forward may have left gathered copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def takes_a_recipe(tensor: Tensor) -> bool:
    """Return whether a load can wait for `materialize`. Any other tensor is written at once."""
    return is_meta(tensor) and can_be_deferred(tensor)


def live_tensors(model: nn.Module) -> list[ModelTensor]:
    """Return every parameter and buffer of `model` that has values, or cannot take a recipe."""
    found = (slot for slot in registered_slots(model) if not takes_a_recipe(slot.tensor))
    return [ModelTensor(tied) for tied in ties(found)]


def check_writable(target: ModelTensor) -> None:
    """Raise unless each element of the tensor has a place of its own in memory."""
    tensor = target.tensor
    if is_lazy(tensor):
        raise RecordingError(f"{target.name} is lazy, and has no shape. Call the model first.")
    if not is_strided(tensor) or not (is_wrapper(tensor) or StridedRegion.of(tensor).is_nested):
        raise RecordingError(
            f"{target.name} is sparse, quantised or expanded, so it cannot be overwritten in "
            "place. Make it a plain, contiguous tensor first, or leave its key out with "
            f"key_map={{{target.name!r}: None}} and allow it to be missing."
        )


def check_unchanged(model: nn.Module, written: Mapping[int, View]) -> None:
    """Raise if `init` would change live tensors. `written` maps their ids to what it writes."""
    changed = [
        target.name
        for target in (live_tensors(model) if written else ())
        if id(target.tensor) in written
        and not _has_values(target.tensor, written[id(target.tensor)])
    ]
    if changed:
        raise RecordingError(
            f"init= writes to tensors that have values already: {listed(changed)}. To keep those "
            "values, make init skip them. To replace them, give each its initialiser in "
            f"rules={{{changed[0]!r}: ...}}."
        )


def _has_values(tensor: Tensor, view: View) -> bool:
    """Return whether this rank's part of `tensor` equals `view`, as after a second reset."""
    recipe = Recipe(view).cast(tensor.dtype)
    if recipe.is_random or view.traits.has_unwritten or recipe.shape != global_shape_of(tensor):
        return False
    if not all(map(has_own_data, local_tensors(tensor))):
        return False
    values = lazy_replay("", recipe)
    for piece in layout_of(tensor).pieces:
        for chunk in chunks(piece.tensor.shape, _COMPARED_ELEMENTS):
            new = torch.empty_like(old := piece.tensor[chunk.slices])
            values.read_(new, tuple(map(operator.add, piece.window.offsets, chunk.offsets)))
            if not torch.equal(new, old):
                return False
    return True


def addresses(tensor: Tensor) -> tuple[int, int]:
    """Return where the memory of a plain tensor starts and ends, with any gaps in it."""
    length = StridedRegion.of(tensor).last + 1 - int(tensor.storage_offset())
    return tensor.data_ptr(), tensor.data_ptr() + length * tensor.itemsize


def writable_alias(tensor: Tensor) -> Tensor:
    """A plain tensor on the same memory, which takes writes also if `tensor` is for inference."""
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


@contextlib.contextmanager
def overwriting(targets: Iterable[ModelTensor]) -> Iterator[None]:
    """Tell autograd that the live ones among `targets` change, and name them in any error."""
    live = [target for target in targets if not has_no_values(target.tensor)]
    for target in live:
        torch.autograd.graph.increment_version([target.tensor, *local_tensors(target.tensor)])
    try:
        yield
    except BaseException as error:
        if live:
            error.add_note(
                "These tensors had values, and may now be overwritten in whole or in part: "
                f"{listed(target.name for target in live)}. Load them again before you use them."
            )
        raise
