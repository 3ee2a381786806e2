"""Check a kernel against the pinned vectors."""

import torch
from torch import Tensor

from shardinit.collector import paused_collector
from shardinit.kernels.interface import Kernel, KernelArgs
from shardinit.stream import DIGESTS, KEY, PROBES, Probe, digest, formula_of


def differences(kernel: Kernel, device: torch.device) -> list[str]:
    """Return the pinned draws that `kernel` gets wrong on `device`. Reads the device once."""
    cases = [
        (distribution, dtype)
        for distribution, digests in DIGESTS.items()
        for dtype in digests
        if (device.type, dtype) != ("mps", "float64")
    ]
    row_starts = [_row_starts(probe, device) for probe in PROBES]
    parts = []
    for distribution, dtype in cases:
        for probe, starts in zip(PROBES, row_starts, strict=True):
            out = torch.zeros(probe.shape, dtype=getattr(torch, dtype), device=device)
            formula = formula_of(distribution, dtype)
            kernel(out, KernelArgs(formula, KEY.value, probe.start, (probe.row_step, 1), starts))
            parts.append(out.view(-1).view(torch.uint8))

    lengths = torch.tensor([len(part) for part in parts], device="cpu").view(len(cases), -1).sum(1)
    drawn = torch.cat(parts).cpu().split(lengths.tolist())
    return [
        f"{distribution} in {dtype}"
        for (distribution, dtype), elements in zip(cases, drawn, strict=True)
        if digest(elements.numpy().tobytes()) != DIGESTS[distribution][dtype]
    ]


def fault_of(kernel: Kernel, device: torch.device) -> str | None:
    """Return why `kernel` must not be used on `device`, or None if it gives the pinned values."""
    try:
        with paused_collector():  # importing Triton would start a full collection
            wrong = differences(kernel, device)
    except torch.OutOfMemoryError:
        raise  # says nothing about the kernel
    except Exception as error:  # a compiler or driver can fail in any way
        return f"it does not run ({type(error).__name__}: {str(error).strip()[-300:]})"
    if wrong:
        return f"it differs from the pinned vectors in {len(wrong)} draws, such as {wrong[0]}"
    return None


def _row_starts(probe: Probe, device: torch.device) -> Tensor | None:
    if probe.row_starts is None:
        return None
    return torch.tensor(probe.row_starts, device="cpu").to(device, non_blocking=True)
