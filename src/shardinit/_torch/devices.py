"""What torch knows about a process's use of its GPUs."""

import torch


def may_have_context(device: torch.device) -> bool:
    """False only if this process has neither selected `device` nor run anything on it.

    `current_device()` is 0 both before any choice and after `set_device(0)`. Only the choice makes
    a CUDA context, and there is no public way to ask for that.
    """
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # absent from CPU builds
    return device.type != "cuda" or has_context is None or bool(has_context(device.index))
