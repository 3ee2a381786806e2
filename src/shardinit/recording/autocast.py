"""Record a call under `torch.autocast` with the casts that it gets in one process."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import has_autocast_rule, is_wrapper, leaves, may_autocast, run_as_on_cpu
from shardinit.recording.histories import StorageHistories
from shardinit.recording.writes import written_by

_ADVICE = "Turn autocast off for this line, and cast its operands yourself, as with .bfloat16()."


def is_cast(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether autocast could change the result of this call."""
    return (
        may_autocast(function)
        and not written_by(getattr(function, "__name__", ""), args, kwargs)
        and any(tensor.is_meta for tensor in leaves([args, kwargs], Tensor))
    )


def record_with_casts(
    histories: StorageHistories, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` as the CPU's autocast would.

    An accelerator has other rules, and a recording does not know every tensor that is on one.
    """
    asked = histories.seeds.devices.accelerators()
    enabled = [kind for kind in ("cpu", *asked) if torch.is_autocast_enabled(kind)]
    has_wrappers = any(map(is_wrapper, leaves([args, kwargs], Tensor)))

    def check(op: Callable[..., Any]) -> None:
        if (asked or has_wrappers) and any(has_autocast_rule(op, kind) for kind in enabled):
            where = f"in code that uses {asked[0]}" if asked else "on a wrapper subclass"
            histories.refuse(f"autocast cannot be recorded {where}. {_ADVICE}")

    check(function)
    if has_wrappers or not enabled:
        return function(*args, **kwargs)
    return run_as_on_cpu(function, args, kwargs, check)
