"""Compare tensors by their bytes."""

import torch
from torch.distributed.tensor import DTensor


def whole(tensor):
    """The global tensor, gathered by torch."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def bytes_of(tensor):
    flat = whole(tensor).cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and bytes_of(a) == bytes_of(b)


def tensors_of(model):
    """Every parameter and buffer by name, ties included."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def model_bytes(model):
    return {name: bytes_of(tensor) for name, tensor in tensors_of(model).items()}
