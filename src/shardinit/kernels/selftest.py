"""Check every backend that this machine has against the pinned vectors."""

import functools
from collections.abc import Iterator

import torch

from shardinit.kernels import gpu, native, reference
from shardinit.kernels.backends import cpu_kernel, fill_staged_
from shardinit.kernels.interface import Kernel
from shardinit.kernels.library import supported_paths
from shardinit.kernels.probing import fault_of

Verdict = tuple[str, bool, str]
"""The backend's name, whether it gives the pinned values, and what it ran on or what is wrong."""

_CPU = torch.device("cpu")


def check_backends() -> list[Verdict]:
    return [_check("reference", reference.fill_, _CPU, "NumPy"), _check_native(), *_check_devices()]


def _check_native() -> Verdict:
    try:
        paths = supported_paths()
    except OSError as error:
        return "native", False, str(error)
    for path in paths:
        verdict = _check("native", functools.partial(native.fill_, path=path), _CPU, path)
        if not verdict[1]:
            break
    return verdict


def _check_devices() -> Iterator[Verdict]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if gpu.is_interpreted():
        yield _check("triton", gpu.fill_, _CPU, "interpreter")
    elif accelerator is not None and accelerator.type == "cuda":
        for index in range(torch.cuda.device_count()):
            device = torch.device("cuda", index)
            yield _check(
                "triton", gpu.fill_, device, f"{device}, {torch.cuda.get_device_name(index)}"
            )
    elif accelerator is not None:
        staged = functools.partial(fill_staged_, cpu_kernel(None))
        yield _check("staging", staged, accelerator, str(accelerator))


def _check(name: str, kernel: Kernel, device: torch.device, detail: str) -> Verdict:
    fault = fault_of(kernel, device)
    return name, fault is None, detail if fault is None else f"{detail}: {fault}"
