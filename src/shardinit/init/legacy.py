"""The truncated normal sampler of torch 2.11 and older, for reproducing old jobs."""

import functools
import math
import warnings

import torch
from torch import Generator, Tensor

from shardinit.errors import RecordingError
from shardinit.init.keys import keys_are_deferred
from shardinit.layout import is_distributed
from shardinit.stream import TruncNormal

LAYOUT_DEPENDENT = (
    "legacy_trunc_normal_ draws from torch's generator, so its values depend on the layout"
)
USE_TRUNC_NORMAL = "Use trunc_normal_; for a config string, unset USE_INPLACE_TRUNC_NORMAL."

_DIGITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


def legacy_trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
    *,
    key: None = None,
    window: None = None,
) -> Tensor:
    """Fill `tensor` with the bits that `torch.nn.init.trunc_normal_` gave in torch 2.11.

    That includes its outliers: a uniform value at the end of its range becomes `a` or `b`, however
    many sigmas away those are. It warns of that once. Use it only to reproduce old jobs.

    Args:
        tensor: A plain floating-point tensor.
        mean: The mean before the cut.
        std: The standard deviation before the cut.
        a: The lower bound: a value, not a number of sigmas. It may be infinite.
        b: The upper bound, likewise.
        generator: The generator to draw from. By default, torch's.
        key: Must be None, since the values come from torch's generator.
        window: Must be None, since the values depend on the layout.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `key` or `window` is given, `tensor` is distributed, `a > b`, `std` is not
            positive, or `mean` or `std` is not finite.
        RecordingError: If it is called while recording, as in `defer`.

    Examples:
        >>> generator = torch.Generator().manual_seed(0)
        >>> weight = shardinit.init.legacy_trunc_normal_(torch.empty(64), generator=generator)
        >>> weight.abs().max().item() <= 2
        True
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}.")
    if keys_are_deferred():
        raise RecordingError(f"{LAYOUT_DEPENDENT} and it cannot be recorded. {USE_TRUNC_NORMAL}")
    if key is not None or window is not None or is_distributed(tensor):
        raise ValueError(
            f"{LAYOUT_DEPENDENT}: it takes no key, no window and no distributed tensor. "
            + USE_TRUNC_NORMAL
        )
    if tensor.dtype not in _DIGITS:
        raise TypeError(f"tensor must have a dtype in {list(_DIGITS)}, not {tensor.dtype}.")
    cut = TruncNormal(mean, std, a, b)
    if cut.std == 0:
        raise ValueError("std must be positive for legacy_trunc_normal_, but is 0.")
    _warn_once()
    # Each step rounds in the tensor's dtype, so none may be merged or reordered.
    low, high = (2 * _normal_cdf((bound - cut.mean) / cut.std) - 1 for bound in (cut.a, cut.b))
    with torch.no_grad():
        _old_uniform_(tensor, low, high, generator).erfinv_()
        return tensor.mul_(cut.std * math.sqrt(2.0)).add_(cut.mean).clamp_(cut.a, cut.b)


def _old_uniform_(tensor: Tensor, low: float, high: float, generator: Generator | None) -> Tensor:
    """Fill `tensor` as torch 2.11's `uniform_` did. Later versions have changed it on the CPU.

    It took only as many random bits as the dtype has digits, rounded the bounds and the width to
    the dtype, and could round up to `high`.
    """
    if not tensor.is_cpu:
        return tensor.uniform_(low, high, generator=generator)
    start, end, one = torch.tensor([low, high, 1.0], dtype=tensor.dtype, device="cpu")
    levels = 2 ** _DIGITS[tensor.dtype]
    step = float(end - start) / levels
    tensor.random_(0, levels, generator=generator)
    if tensor.dtype.itemsize == 2:  # addcmul computes in float32 and rounds once
        return torch.addcmul(start, tensor, one, value=step, out=tensor)
    return torch.add(start, tensor, alpha=step, out=tensor)  # fused wherever uniform_ was


def _normal_cdf(z: float) -> float:
    return (1.0 + math.erf(z / math.sqrt(2.0))) / 2.0


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "legacy_trunc_normal_ reproduces the outliers of torch 2.11: about one float32 value in "
        "17 million, and far more in half precision, lands on a bound, however many sigmas away "
        "that is. Use it only to reproduce old jobs.",
        stacklevel=3,
    )
