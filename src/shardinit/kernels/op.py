"""The one custom op as which torch sees every draw."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import is_compiler_imported, is_unobserved
from shardinit.kernels.arguments import check_draw, check_indices, check_storage, checked_formula
from shardinit.kernels.backends import kernel_for
from shardinit.kernels.interface import KernelArgs
from shardinit.stream import Bits, Distribution, Normal, TruncNormal, Uniform

_KINDS: dict[str, type[Distribution]] = {
    kind.__name__: kind for kind in (Bits, Uniform, Normal, TruncNormal)
}
_ARGUMENTS = ("out", "kind", "parameters", "key", "start", "steps", "row_starts")

# `torch.library.custom_op` would import torch._dynamo on the first call, which takes seconds.
_LIBRARY = torch.library.Library("shardinit", "FRAGMENT")
_LIBRARY.define(
    "draw_(Tensor(a!) out, str kind, float[] parameters, SymInt? key, SymInt start, "
    "SymInt[] steps, Tensor? row_starts) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
DRAW_OP = torch.ops.shardinit.draw_.default


def draw_(
    out: Tensor,
    distribution: Distribution,
    key: int | None,
    start: int,
    steps: Sequence[int],
    row_starts: Tensor | None = None,
) -> None:
    """Overwrite the plain tensor `out` with part of a draw. No collectives, no host syncs.

    The element at `(i0, i1, ...)` gets global index `start + i0 * steps[0] + i1 * steps[1] + ...`,
    plus `row_starts[i0]` if that is given. `key` is a `Key.value`, or None on a meta tensor whose
    draw is named later. Autograd sees only that the version of `out` moves.
    """
    if key is not None:
        if not 0 <= key < 2**64:
            raise ValueError(f"key must lie in [0, 2**64), not {key}.")
        if row_starts is None and is_unobserved(out):  # dispatching outlasts a small draw
            _uncompiled(_fill, out, distribution, key, start, steps, None)
            return
        key = key - 2**64 if key >= 2**63 else key  # an op's integers are signed
    parameters = [getattr(distribution, name) for name in distribution.__match_args__]
    DRAW_OP(out, type(distribution).__name__, parameters, key, start, steps, row_starts)


def decode_draw(
    args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> tuple[Distribution, int | None, int, tuple[int, ...], Tensor | None]:
    """Return the arguments of `draw_` after `out`, for a dispatch mode that sees `DRAW_OP`."""
    given = dict(zip(_ARGUMENTS, args, strict=False)) | dict(kwargs or {})
    key = None if given["key"] is None else given["key"] % 2**64
    distribution = _distribution(given["kind"], *given["parameters"])
    return distribution, key, given["start"], tuple(given["steps"]), given["row_starts"]


@functools.lru_cache(maxsize=4096)
def _distribution(kind: str, *parameters: float) -> Distribution:
    return _KINDS[kind](*parameters)


def _draw_meta(
    out: Tensor,
    kind: str,
    parameters: list[float],
    key: int | None,
    start: int,
    steps: list[int],
    row_starts: Tensor | None,
) -> None:
    check_draw(out, _distribution(kind, *parameters))
    check_indices(out, start, steps, row_starts)
    torch.autograd.graph.increment_version(out)


def _draw(
    out: Tensor,
    kind: str,
    parameters: list[float],
    key: int | None,
    start: int,
    steps: list[int],
    row_starts: Tensor | None,
) -> None:
    if key is None:
        raise ValueError(f"A draw on {out.device} needs a key; only a meta tensor can go without.")
    _fill(out, _distribution(kind, *parameters), key % 2**64, start, steps, row_starts)


def _fill(
    out: Tensor,
    distribution: Distribution,
    key: int,
    start: int,
    steps: Sequence[int],
    row_starts: Tensor | None,
) -> None:
    formula = checked_formula(out, distribution)
    check_indices(out, start, steps, row_starts)
    fill_ = kernel_for(out.device)
    if out.numel():
        check_storage(out)
        fill_(out, KernelArgs(formula, key, start, steps, row_starts))
    torch.autograd.graph.increment_version(out)


@functools.cache
def _hidden_from_dynamo(function: Callable[..., None]) -> Callable[..., None]:
    hidden: Callable[..., None] = torch.compiler.disable(function)
    return hidden


def _uncompiled(function: Callable[..., None], *args: Any) -> None:
    """Call `function` unseen by dynamo, which after a graph break would trace the kernel."""
    (_hidden_from_dynamo(function) if is_compiler_imported() else function)(*args)


_LIBRARY.impl("draw_", functools.partial(_uncompiled, _draw), "CompositeExplicitAutograd")
_LIBRARY.impl("draw_", _draw_meta, "Meta")
_LIBRARY.impl("draw_", torch.library.fallthrough_kernel, "Autograd")
