"""The error for code that needs a deferred tensor's values. Torch would advise `to_empty`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardinit.errors import UninitializedError

_NEED_VALUES = {"cpu", "cuda", "xpu", "item", "tolist", "numpy"}


class StillDeferredError(UninitializedError, NotImplementedError):
    """Also the class that torch raises for a meta tensor, which some libraries catch."""


def still_deferred(what: str) -> StillDeferredError:
    return StillDeferredError(
        f"{what} needs values, but the model is still deferred and has none. Call "
        "shardinit.materialize(model, seed=...) first, which also takes device=. To edit the model "
        "before that, use shardinit.defer(edit, model)."
    )


def check_needs_no_values(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise for a method of a deferred tensor that would read it, or move it to a real device."""
    if name in _NEED_VALUES:
        raise still_deferred(f"{name}()")
    if name == "to":
        target = args[1] if len(args) > 1 else kwargs.get("device")
        device = target.device if isinstance(target, Tensor) else target
        if isinstance(device, int) or (
            isinstance(device, str | torch.device) and torch.device(device).type != "meta"
        ):
            raise still_deferred(f"A move to {device}, as in loading, saving or to(),")
