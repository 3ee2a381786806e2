"""The names of dtypes, and moving the bits of any dtype."""

import torch
from torch import Tensor

FLOATS_BY_NAME = {
    **dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["fp16", "float16", "half"], torch.float16),
    **dict.fromkeys(["fp32", "float32", "float"], torch.float32),
    **dict.fromkeys(["fp64", "float64", "double"], torch.float64),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def dtype_name(dtype: torch.dtype) -> str:
    """Return torch's name for `dtype` without its prefix. Fingerprints are made of it."""
    return str(dtype).removeprefix("torch.")


def parse_float_dtype(text: str) -> torch.dtype | None:
    """Return the dtype that a person means by `bf16`, `Float16` or `torch.float`."""
    return FLOATS_BY_NAME.get(text.lower().removeprefix("torch."))


def bits_dtype(itemsize: int) -> torch.dtype:
    """Return the dtype that `as_bits` gives elements of `itemsize` bytes."""
    return _BITS[itemsize]


def as_bits(tensor: Tensor) -> Tensor:
    """Return a view in a dtype of the same size that every op supports, as packed dtypes do not."""
    return tensor.view(_BITS[tensor.dtype.itemsize])


def copy_(out: Tensor, values: Tensor) -> None:
    """Do `out.copy_(values)`, also for packed dtypes, which torch cannot copy through strides."""
    if out.dtype == values.dtype and not (values.is_conj() or values.is_neg()):
        out, values = as_bits(out), as_bits(values)
    out.copy_(to_device(values, out.device))


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move values without making the host wait, where the device allows that."""
    if values.device == device:
        return values
    if 0 in values.stride() and values.numel():  # expanded, as scales are: each crosses once
        once = [
            1 if stride == 0 else size
            for size, stride in zip(values.shape, values.stride(), strict=True)
        ]
        if once != list(values.shape):
            return to_device(values.as_strided(once, values.stride()), device).expand(values.shape)
    if device.type == "cuda":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def raw_bytes(tensor: Tensor) -> memoryview:
    """Return a tensor's bytes in row-major order. Only a contiguous CPU tensor is not copied."""
    flat = as_bits(tensor).contiguous().cpu().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data
