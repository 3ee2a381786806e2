"""The device of `with torch.device(...)`, as it was given.

`torch.get_default_device` asks a new tensor, which in a recording claims to be on the CPU.
"""

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext


def given_default_device() -> torch.device | None:
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)
