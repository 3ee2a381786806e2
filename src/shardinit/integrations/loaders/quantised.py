"""Keep a library's loader from casting the codes of quantised weights as if they were values."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardinit._torch import no_modes
from shardinit.errors import CheckpointError
from shardinit.formats import dequantised
from shardinit.materializing import dtype_message
from shardinit.model import ModelTensor, persistent_tensors, slots, ties
from shardinit.recipe import saved_in
from shardinit.recording import view_of


def may_be_quantised(saved: Mapping[str, Any]) -> bool:
    """Return whether any tensor has a dtype that codes are kept in."""
    tensors = (each for each in saved.values() if isinstance(each, Tensor))
    return any(each.itemsize == 1 and each.dtype != torch.bool for each in tensors)


@contextmanager
def decoding(
    model: nn.Module, saved: Mapping[str, Tensor], config: Mapping[str, Any] | None = None
) -> Iterator[dict[str, Tensor]]:
    """Yield `saved`, decoded, for a loader to put into `model`.

    Afterwards, raise if the loader has cast codes as if they were values, as `load` would.
    """
    if config is None and not may_be_quantised(saved):
        yield dict(saved)
        return
    with no_modes():
        names = list(persistent_tensors(model))
    yield dict(dequantised(saved, names, config))
    with no_modes():
        targets = [ModelTensor(tied) for tied in ties(slots(model)) if tied[0].tensor.is_meta]
    views = {target: view_of(target.tensor) for target in targets if target.is_persistent}
    used = {each.key for view in views.values() for each in saved_in(view)}
    if message := dtype_message(views, [key for key in saved if key not in used]):
        raise CheckpointError(f"from_pretrained of {type(model).__name__}: {message}")
