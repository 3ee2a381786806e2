"""Choose the kernel for a device."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from shardinit.errors import ConfigError, Error
from shardinit.kernels import gpu, native, reference
from shardinit.kernels.interface import Kernel, KernelArgs, in_chunks
from shardinit.kernels.library import load_library
from shardinit.kernels.memory import allocate
from shardinit.kernels.probing import fault_of
from shardinit.ranks import rank_device

BACKENDS = ("reference", "native", "triton")
STAGING_BYTES = 4 * 2**20


def forced_backend() -> str | None:
    name = os.environ.get("SHARDINIT_BACKEND") or None
    if name is not None and name not in BACKENDS:
        raise ConfigError(
            f"SHARDINIT_BACKEND={name} names no backend. Use {', '.join(BACKENDS)}, or unset it."
        )
    return name


def kernel_for(device: torch.device) -> Kernel:
    """Return the kernel for `device`. On a GPU, the first call checks it, which waits."""
    return _choose(forced_backend(), device)


def warmup(device: torch.device | str | int) -> None:
    """Do now what the first draw on `device` would do: load its kernel and, on a GPU, check it.

    That check is the only time that a draw with `key=` on a GPU makes the host wait. Call this
    before a region that must not wait, such as a CUDA graph capture. If the check fails, it warns,
    and draws go through the CPU, which does wait.

    Args:
        device: The device that tensors will be filled on. A bare "cuda" is this rank's GPU.

    Raises:
        ConfigError: If `SHARDINIT_BACKEND` names no backend, or one that cannot fill on `device`.
        Error: If the check would run inside a CUDA graph capture, or a forced Triton kernel fails.
        OSError: If the native kernel is forced, and cannot be loaded.

    Examples:
        >>> shardinit.warmup("cuda" if torch.cuda.is_available() else "cpu")
    """
    kernel_for(torch.empty(0, device=rank_device(device)).device)  # as a tensor spells it


@functools.cache
def _choose(forced: str | None, device: torch.device) -> Kernel:
    if forced == "triton":
        return _forced_triton(device)
    if device.type == "cpu":
        return cpu_kernel(forced)
    staged = functools.partial(fill_staged_, cpu_kernel(forced))
    if device.type == "cuda" and forced is None:  # torch calls ROCm "cuda" too
        return checked_or(staged, gpu.fill_, device)
    return staged


def cpu_kernel(forced: str | None) -> Kernel:
    if forced == "reference":
        return reference.fill_
    try:
        load_library()
    except OSError as error:
        if forced == "native":
            raise
        message = f"{error} Until then, draws on the CPU are the same but far slower."
        warnings.warn(message, stacklevel=2)
        return reference.fill_
    return native.fill_


def fill_staged_(cpu_kernel: Kernel, out: Tensor, args: KernelArgs) -> None:
    """Fill `out` through a buffer on the CPU, on a device that has no kernel of its own.

    Each copy waits for the device, since the next part reuses the buffer.
    """
    length = min(out.numel(), STAGING_BYTES // out.element_size())
    if args.row_starts is not None:  # their copy on the CPU counts as scratch too
        length = min(length, STAGING_BYTES // 8 * (out.numel() // len(out)))
    buffer = allocate((length,), out.dtype, "cpu")
    for part, part_args in in_chunks(out.data, args, length):
        staged = buffer[: part.numel()].view(part.shape)
        row_starts = None if part_args.row_starts is None else part_args.row_starts.cpu()
        cpu_kernel(staged, part_args._replace(row_starts=row_starts))
        part.copy_(staged)


def checked_or(fallback: Kernel, kernel: Kernel, device: torch.device) -> Kernel:
    """Return `kernel` if it gives the pinned values on `device`. Else warn, and use `fallback`."""
    with _may_wait(device):
        fault = fault_of(kernel, device)
    if fault is None:
        return kernel
    warnings.warn(
        f"shardinit cannot use its Triton kernel on {device}: {fault}. It fills through a buffer "
        "on the CPU instead, which gives the right values but is slower and waits for the device.",
        stacklevel=2,
    )
    return fallback


def _forced_triton(device: torch.device) -> Kernel:
    if device.type == "cpu" and not gpu.is_interpreted() and torch.cuda.is_available():
        return cpu_kernel(None)  # a model for the GPU still has some steps drawn on the CPU
    if device.type != ("cpu" if gpu.is_interpreted() else "cuda"):
        raise ConfigError(
            f"SHARDINIT_BACKEND=triton cannot fill a tensor on {device}. It needs a CUDA or ROCm "
            "tensor, or a CPU tensor and TRITON_INTERPRET=1."
        )
    with _may_wait(device):
        fault = fault_of(gpu.fill_, device)
    if fault is not None:
        raise Error(f"SHARDINIT_BACKEND=triton cannot be used on {device}: {fault}. Unset it.")
    return gpu.fill_


@contextlib.contextmanager
def _may_wait(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    if torch.cuda.is_current_stream_capturing():
        raise Error(
            f"The first draw on {device} checks the kernel, which a CUDA graph cannot capture. "
            "Call shardinit.warmup(device) before the capture."
        )
    mode = torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
