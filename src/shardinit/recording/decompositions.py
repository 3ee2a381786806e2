"""Torch ops in terms of constants, copies, draws and elementwise steps, which replay on a window.

Each entry is given the op's result, still unwritten, and its arguments by name. It writes the
result with ordinary ops, which are recorded in turn. An op with no entry needs its inputs whole.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardinit._torch import TO_COPY
from shardinit.kernels import draw_
from shardinit.layout import StridedRegion
from shardinit.stream import Distribution, Normal, Uniform

aten = torch.ops.aten
Arguments = Mapping[str, Any]
DRAWN_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Decomposition(NamedTuple):
    write: Callable[[Tensor, Arguments], object]
    applies: Callable[[Tensor, Arguments], bool] = lambda out, a: True


def record_draw_(out: Tensor, distribution: Distribution) -> Tensor:
    """Record one draw over `out`, to be named later."""
    draw_(out, distribution, None, 0, StridedRegion.contiguous(out.shape).strides)
    return out


def _is_float(out: Tensor, a: Arguments) -> bool:
    return out.dtype in DRAWN_DTYPES


def _unit(out: Tensor) -> Tensor:
    """Values strictly between 0 and 1, in the shape of `out`."""
    return record_draw_(torch.empty(out.shape, dtype=torch.float32), Uniform(0.0, 1.0))


def _normal(out: Tensor, a: Arguments) -> None:
    mean, std = a.get("mean", 0.0), a.get("std", 1.0)
    if isinstance(mean, Tensor) or isinstance(std, Tensor):
        record_draw_(out, Normal(0.0, 1.0)).mul_(std).add_(mean)
    else:
        record_draw_(out, Normal(mean, std))


def _bernoulli(out: Tensor, a: Arguments) -> None:
    p = a.get("p", a["self"])
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ValueError(f"bernoulli_ expects p in [0, 1], but p is {p}.")
    out.copy_(_unit(out) < p)


def _cat(out: Tensor, a: Arguments) -> None:
    start = 0
    for part in a["tensors"]:
        if part.numel():
            out.narrow(a["dim"], start, part.shape[a["dim"]]).copy_(part)
            start += part.shape[a["dim"]]


def _stack(out: Tensor, a: Arguments) -> None:
    for index, part in enumerate(a["tensors"]):
        out.select(a["dim"], index).copy_(part)


def _repeat(out: Tensor, a: Arguments) -> None:
    sizes = [1] * (out.dim() - a["self"].dim()) + list(a["self"].shape)
    source = a["self"].reshape([n for size in sizes for n in (1, size)])
    out.view([n for pair in zip(a["repeats"], sizes, strict=True) for n in pair]).copy_(source)


def _above_diagonal(out: Tensor) -> Tensor:
    return torch.arange(out.shape[-1]) - torch.arange(out.shape[-2]).unsqueeze(1)


def _triangle(drop: Callable[[Tensor, int], Tensor]) -> Decomposition:
    return Decomposition(
        lambda out, a: out.copy_(
            a["self"].masked_fill(drop(_above_diagonal(out), a["diagonal"]), 0)
        )
    )


def _from_unit(
    transform: Callable[[Tensor, Arguments], Tensor], valid: Callable[[Arguments], bool]
) -> Decomposition:
    """Parameters that are not `valid` go to torch, which has the message for them."""
    return Decomposition(
        lambda out, a: out.copy_(transform(_unit(out), a)),
        lambda out, a: _is_float(out, a) and valid(a),
    )


_GROUPS: dict[str, Decomposition] = {
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided": Decomposition(
        lambda out, a: None
    ),
    "zeros zeros_like new_zeros zero_ zero": Decomposition(lambda out, a: out.fill_(0)),
    "ones ones_like new_ones": Decomposition(lambda out, a: out.fill_(1)),
    "full full_like new_full": Decomposition(lambda out, a: out.fill_(a["fill_value"])),
    "scalar_tensor": Decomposition(lambda out, a: out.fill_(a["s"])),
    "fill": Decomposition(lambda out, a: out.fill_(a["value"])),
    "clone lift_fresh_copy": Decomposition(lambda out, a: out.copy_(a["self"])),
    "cat": Decomposition(_cat),
    "stack": Decomposition(_stack),
    "repeat": Decomposition(_repeat),
    "eye": Decomposition(lambda out, a: out.copy_(_above_diagonal(out) == 0)),
    "tril tril_": _triangle(torch.gt),
    "triu triu_": _triangle(torch.lt),
    "uniform_ rand rand_like": Decomposition(
        lambda out, a: record_draw_(out, Uniform(a.get("from", 0.0), a.get("to", 1.0))), _is_float
    ),
    "normal normal_ randn randn_like": Decomposition(_normal, _is_float),
    "log_normal_": Decomposition(
        lambda out, a: record_draw_(out, Normal(a["mean"], a["std"])).exp_(), _is_float
    ),
    "bernoulli bernoulli_": Decomposition(_bernoulli),
    "exponential_": _from_unit(lambda u, a: u.log() / -a["lambd"], lambda a: a["lambd"] > 0),
    "cauchy_": _from_unit(
        lambda u, a: ((u - 0.5) * math.pi).tan() * a["sigma"] + a["median"],
        lambda a: a["sigma"] > 0,
    ),
    "geometric_": _from_unit(
        lambda u, a: (u.log() / math.log1p(-a["p"])).ceil(), lambda a: 0 < a["p"] < 1
    ),
}
DECOMPOSITIONS = {
    getattr(aten, name): entry for names, entry in _GROUPS.items() for name in names.split()
}
DECOMPOSITIONS[TO_COPY] = DECOMPOSITIONS[aten.clone]

# Other libraries' custom ops, by name. `integrations/` fills this.
LIBRARY_DECOMPOSITIONS: dict[str, Decomposition] = {}
