"""Every unquantised dtype of the installed torch."""

import re

import torch

_ALL = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
DTYPES = [dtype for dtype in _ALL if not str(dtype).startswith("torch.q")]
OPAQUE = [
    dtype for dtype in DTYPES if re.fullmatch(r"torch\.(bits.*|float4.*|u?int[1-7])", str(dtype))
]
