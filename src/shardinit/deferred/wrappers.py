"""Give a wrapper subclass, such as torchao's weights, a recipe: through its inner tensors.

Like a DTensor, a wrapper has no storage of its own, so a twin carries its recipe through sharding.
"""

from collections.abc import Iterator

from torch import Tensor

from shardinit._torch import inner_tensors, is_wrapper, reset_versions, sole_inner, take_apart
from shardinit.deferred.values import TWIN_ATTRIBUTE
from shardinit.errors import RecordingError
from shardinit.layout import is_distributed
from shardinit.model import Slot
from shardinit.recipe import View, Wrapped
from shardinit.recording import Recording


def is_recorded_wrapper(tensor: Tensor) -> bool:
    return tensor.is_meta and is_wrapper(tensor) and not is_distributed(tensor)


def twin_slots(recording: Recording, slot: Slot) -> Iterator[Slot]:
    """Slots of plain tensors to keep in the place of a wrapper's: its twin, then what it wraps."""
    wrapper = slot.tensor
    if (twin := sole_inner(wrapper)) is None:
        twin = vars(wrapper).get(TWIN_ATTRIBUTE)
        if twin is None or (twin.shape, twin.dtype) != (wrapper.shape, wrapper.dtype):
            twin = recording.empty(wrapper.shape, wrapper.dtype)
        recording.adopt(twin, _view(recording, wrapper, slot.name))
    vars(wrapper)[TWIN_ATTRIBUTE] = twin
    reset_versions([wrapper])
    for tensor in (twin, *_innermost(wrapper)):
        yield slot._replace(tensor=tensor)


def _view(recording: Recording, tensor: Tensor, name: str) -> View:
    if not is_wrapper(tensor):
        return recording.view(tensor)
    if (parts := take_apart(tensor)) is None:
        raise RecordingError(
            f"{name} is a {type(tensor).__name__}, whose values defer cannot follow. Give that "
            "class __tensor_flatten__ and __tensor_unflatten__, or convert after materialize."
        )
    spec, inner = parts
    views = {key: _view(recording, value, name) for key, value in inner.items()}
    return View.of(Wrapped(spec, views), spec.shape, tensor.dtype)


def _innermost(tensor: Tensor) -> Iterator[Tensor]:
    for inner in inner_tensors(tensor):
        yield from _innermost(inner) if is_wrapper(inner) else [inner] * inner.is_meta
