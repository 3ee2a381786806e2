"""Find the elements of a tensor that nothing gives a value."""

from typing import NamedTuple

import torch

from shardinit._torch import leaves
from shardinit.layout import CopyRequest, StridedRegion, translate
from shardinit.recipe.replay import evaluate
from shardinit.recipe.steps import (
    BlockwiseOp,
    Call,
    FullTensorOp,
    OpStep,
    Unwritten,
    View,
    Wrapped,
    Write,
    reachable,
    trace,
)

_SCATTERS = {
    "index_put",
    "index_copy",
    "index_fill",
    "scatter",
    "put",
    "where",
    "masked_fill",
    "masked_scatter",
}
_CONTROLS = ("indices", "index", "mask", "condition")
_MAX_TRIAL = 2**26  # elements


class UnwrittenPart(NamedTuple):
    region: StridedRegion  # of a contiguous tensor of the view's shape
    reason: str | None


def unwritten_parts(view: View) -> list[UnwrittenPart]:
    found = _possibly_unwritten(view) if view.traits.has_unwritten else []
    return [] if found and _are_overwritten(view) else found


def _are_overwritten(view: View) -> bool:
    """Return whether writes at scattered indices cover all that looks unwritten.

    If the steps only move values, this is exact: replay twice, with 0 and with 1 for the unwritten
    elements, and see whether the result changes.
    """
    steps = [write.step for write in reachable(view) if write.traits.has_unwritten]
    calls = [step.call for step in steps if isinstance(step, OpStep)]
    if not calls or not all(map(_only_moves, calls)) or view.region.numel > _MAX_TRIAL:
        return False
    trials = [evaluate(view, 0, unwritten).contiguous().view(-1) for unwritten in (0, 1)]
    return torch.equal(*(trial.view(torch.uint8) for trial in trials))


def _only_moves(call: Call) -> bool:
    arguments = call.arguments
    controls = leaves([arguments.get(name) for name in _CONTROLS], View)
    return (
        str(call.operator).strip("_") in _SCATTERS
        and not (arguments.get("accumulate") or arguments.get("reduce"))
        and not any(view.traits.needs_seed or view.traits.has_unwritten for view in controls)
    )


def _possibly_unwritten(view: View) -> list[UnwrittenPart]:
    """Trace unwritten elements through copies and elementwise steps. Other ops spread them."""
    found: list[UnwrittenPart] = []
    # Behind an op on full tensors, the third item is the part of `view` that its result fills.
    work: list[tuple[Write, CopyRequest, StridedRegion | None]] = [
        (view.state, CopyRequest.of(view.region), None)
    ]
    seen = set(work)
    for state, wanted, spoiled in work:
        for write, requests in trace(state, wanted):
            for request in requests if write.traits.has_unwritten else ():
                if isinstance(write.step, Unwritten):
                    found.append(UnwrittenPart(spoiled or request.out, write.step.reason))
                fresh = [item for item in _inputs(write, request, spoiled) if item not in seen]
                seen.update(fresh)
                work += fresh
    return list(dict.fromkeys(found))


def describe_unwritten(found: list[UnwrittenPart], shape: tuple[int, ...]) -> str:
    everything = StridedRegion.contiguous(shape)
    count = min(everything.numel, sum(part.region.numel for part in found))
    if count == everything.numel:
        return f"all {count:,} elements"
    row = everything.strides[0]
    first = min(part.region.offset for part in found) // row
    last = max(part.region.last for part in found) // row
    noun = "row" if len(shape) > 1 else "element"
    span = f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"
    return span if count == (last - first + 1) * row else f"{count:,} elements among {span}"


def _inputs(
    write: Write, request: CopyRequest, spoiled: StridedRegion | None
) -> list[tuple[Write, CopyRequest, StridedRegion | None]]:
    if isinstance(write.step, BlockwiseOp | FullTensorOp | Wrapped):
        return [
            (view.state, CopyRequest.of(view.region), spoiled or request.out)
            for view in write.inputs
        ]
    return [
        (view.state, part, spoiled)
        for view in write.inputs
        for part in translate(request, write.region, view.region.expand(write.region.shape))
    ]
