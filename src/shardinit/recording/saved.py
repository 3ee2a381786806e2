"""Bring the tensors of a checkpoint into a recording."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from shardinit._torch import no_modes
from shardinit.recipe import Load, Recipe, View, lazy_replay
from shardinit.recording.context import current_recording, recording
from shardinit.recording.histories import StorageHistories
from shardinit.sources import LazyTensor


def saved_tensor(saved: LazyTensor) -> Tensor:
    """A recorded tensor with the values of `saved`. Nothing is read."""
    histories = current_recording()
    assert histories is not None
    with no_modes():
        tensor = torch.empty(saved.shape, dtype=saved.dtype, device="meta")
        histories.states[tensor.untyped_storage()] = View.of(
            Load(saved), saved.shape, saved.dtype
        ).state
    return tensor


def view_of(tensor: Tensor) -> View:
    """The values of a recorded tensor, as steps."""
    histories = current_recording()
    assert histories is not None
    with no_modes():
        return histories.read(tensor)


def converted(
    tensors: Iterable[LazyTensor], convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
) -> list[LazyTensor]:
    """What `convert` makes of `tensors`, by key. A window of it reads only what it needs."""
    with recording(StorageHistories(lambda storage: ())):
        results = convert({saved.key: saved_tensor(saved) for saved in tensors})
        return [lazy_replay(key, Recipe(view_of(tensor))) for key, tensor in results.items()]
