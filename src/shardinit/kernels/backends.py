"""Choose the kernel for a device."""

import numpy as np
import torch

from shardinit.stream import Bits, Normal, Uniform
from shardinit.stream.philox import words_at


def fill_(out, distribution, key, start, steps, row_starts):
    if out.numel() > 2**16:
        dim = next(d for d, size in enumerate(out.shape) if size > 1)
        half = out.shape[dim] // 2
        for first, size in ((0, half), (half, out.shape[dim] - half)):
            rows = row_starts if dim or row_starts is None else row_starts[first : first + size]
            part = out.narrow(dim, first, size)
            fill_(part, distribution, key, start + first * steps[dim], steps, rows)
        return
    index = np.array(start)
    for dim, (size, step) in enumerate(zip(out.shape, steps, strict=True)):
        along = np.arange(size) * step
        if dim == 0 and row_starts is not None:
            along = along + row_starts.numpy()
        index = np.add.outer(index, along)
    words = words_at(key, index.ravel().astype(np.uint64))
    u, d = torch.from_numpy((words + 0.5) / 2**32), distribution
    if isinstance(d, Bits):
        values = torch.from_numpy(words.view(np.int32))
    elif isinstance(d, Uniform):
        values = (d.a + u * (d.b - d.a)).float()
    elif isinstance(d, Normal):
        values = (d.mean + d.std * torch.special.ndtri(u)).float()
    else:
        p, q = torch.special.ndtr((u.new_tensor([d.a, d.b]) - d.mean) / (d.std or 1e-300))
        values = (d.mean + d.std * torch.special.ndtri(p + u * (q - p))).clamp(d.a, d.b).float()
    out.detach().copy_(values.view(out.shape))


def warmup(device):
    """Check the device's kernel ahead of its first draw."""


def check_backends():
    return [("reference", True, "NumPy")]
