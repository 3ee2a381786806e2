"""Which device is this rank's, and which devices a process group takes."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from shardinit._torch import may_have_context


def rank_device(
    device: torch.device | str | int, group: ProcessGroup | None = None
) -> torch.device:
    """Return this rank's device of the type of `device`. No collectives.

    It is the first that is known of: the index in `device`, the device that `group` or the default
    group is bound to, the one that the process has chosen, and the local rank. A rank that has not
    chosen gets it as its current device, since FSDP2 and a bare "cuda" use that one.
    """
    device = torch.device(device)
    module: Any = getattr(torch, device.type, None)
    if device.type == "cpu" or not hasattr(module, "is_initialized"):  # no choice, as with MPS
        return device
    if not dist.is_initialized() and "LOCAL_RANK" not in os.environ:
        index = module.current_device() if device.index is None else device.index
        return torch.device(device.type, index)
    bound = _bound_device(device.type, group)
    current = module.current_device() if module.is_initialized() else None
    rank = dist.get_rank() if dist.is_initialized() else 0
    count = max(module.device_count(), 1)
    has_chosen = bool(current) or (
        current == 0 and bound is None and _has_chosen_device_0(device.type, rank % count)
    )
    if device.index is None:
        index = current if has_chosen else int(os.environ.get("LOCAL_RANK", rank)) % count
        device = bound or torch.device(device.type, index)
    if not has_chosen:
        module.set_device(bound or device)
    return device


def backends_of(group: ProcessGroup | None) -> dict[str, str]:
    """Return the backend of each device type."""
    pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
    return {device_type: backend for device_type, _, backend in pairs}


def _has_chosen_device_0(device_type: str, barrier_index: int) -> bool:
    """Return whether device 0 is current by choice, and not only because it is the default.

    Choosing it makes a context there, but so does a `barrier()` before any choice. That also makes
    one on the device that NCCL guesses for it, the rank modulo the number of devices.
    """
    on_0, on_guess = (may_have_context(torch.device(device_type, i)) for i in (0, barrier_index))
    return on_0 and not (on_guess and barrier_index)


def _bound_device(device_type: str, group: ProcessGroup | None) -> torch.device | None:
    """Return the `device_id` that `group`, or else the default group, was made with."""
    for candidate in (group, dist.group.WORLD):
        bound: torch.device | None = getattr(candidate, "bound_device_id", None)
        if bound is not None and bound.type == device_type:
            return bound
    return None
