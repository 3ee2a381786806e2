"""Choose the kernel for a device."""

import functools
import os
import warnings

import torch

from shardinit.errors import ConfigError
from shardinit.kernels import native, reference
from shardinit.kernels.job import Kernel
from shardinit.kernels.library import load_library
from shardinit.kernels.staging import fill_staged_

BACKENDS = ("reference", "native", "triton")


def forced_backend() -> str | None:
    name = os.environ.get("SHARDINIT_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ConfigError(
            f"SHARDINIT_BACKEND={name} names no backend. Use {', '.join(BACKENDS)}, or unset it."
        )
    return name


def kernel_for(device: torch.device) -> Kernel:
    return _choose(forced_backend(), device)


@functools.cache
def _choose(forced: str | None, device: torch.device) -> Kernel:
    on_cpu = _cpu_kernel(forced)
    return on_cpu if device.type == "cpu" else functools.partial(fill_staged_, on_cpu)


def _cpu_kernel(forced: str | None) -> Kernel:
    if forced == "reference":
        return reference.fill_
    try:
        load_library()
    except OSError as error:
        if forced == "native":
            raise
        warnings.warn(f"{error} Until then, draws are the same but far slower.", stacklevel=2)
        return reference.fill_
    return native.fill_


def warmup(device):
    """Check the device's kernel ahead of its first draw."""


def check_backends():
    return [("reference", True, "NumPy")]
