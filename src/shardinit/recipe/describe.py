"""A recipe in words. Draws go unnamed, so that equal layers read alike."""

import dataclasses
import functools
import itertools

from shardinit.dtypes import dtype_name
from shardinit.recipe.reductions import is_streamed
from shardinit.recipe.steps import (
    BlockwiseOp,
    Constant,
    Copy,
    Draw,
    Elementwise,
    FullTensorOp,
    Literal,
    Load,
    View,
    Wrapped,
    Write,
    is_computed,
    saved_in,
)
from shardinit.stream import Bits, Distribution, Normal, TruncNormal, Uniform

_DISTRIBUTIONS = {Bits: "bits", Uniform: "uniform", Normal: "normal", TruncNormal: "trunc_normal"}
_DEPTH = 8
_PARTS = 4


def describe(view: View, depth: int = _DEPTH) -> str:
    if view.traits.is_saved and not view.traits.is_random and not is_computed(view):
        first, *rest = sorted(saved.key for saved in saved_in(view))
        return f"loaded from {first}" + (f" and {len(rest)} more" if rest else "")
    if not view.live:
        return "no elements"
    if len(view.live) == 1:
        return _step(view.live[0], depth)
    parts = list(dict.fromkeys(_step(write, depth) for write in view.live[:-65:-1]))
    more = ["..."] if len(parts) > _PARTS else []
    return f"{len(view.live)} parts ({'; '.join(itertools.chain(parts[:_PARTS], more))})"


def _step(write: Write, depth: int) -> str:
    match step := write.step:
        case Draw():
            return _distribution(step.distribution)
        case Constant():
            return f"constant {step.value:.6g}"
        case Literal():
            return "literal values"
        case Wrapped():
            return f"{_input(write, depth)}, in {step.spec.kind.__name__}"
        case Load():
            return f"loaded from {step.tensor.key}"
        case Copy() if step.source.dtype == write.dtype:
            return _input(write, depth)
        case Copy():
            return f"{_input(write, depth)}, as {dtype_name(write.dtype)}"
        case Elementwise() | BlockwiseOp() | FullTensorOp():
            is_whole = isinstance(step, FullTensorOp) and not is_streamed(step.call)
            op = f"{step.call.operator}{' (whole)' if is_whole else ''}"
            return f"{_input(write, depth)}, {op}" if write.inputs else op
    return "unwritten"


@functools.lru_cache(maxsize=1024)
def _distribution(distribution: Distribution) -> str:
    fields = dataclasses.asdict(distribution).items()
    listed = ", ".join(f"{name}={value:.6g}" for name, value in fields)
    return f"{_DISTRIBUTIONS[type(distribution)]}({listed})"


def _input(write: Write, depth: int) -> str:
    """Return the input that matters most: the first saved one, or else the first random one."""
    view = max(write.inputs, key=lambda view: (view.traits.is_saved, view.traits.is_random))
    return describe(view, depth // len(view.live) - 1) if depth > 0 and view.live else "..."
