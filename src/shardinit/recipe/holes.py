"""Find the elements of a tensor that nothing gives a value."""

from typing import NamedTuple

import torch

from shardinit.recipe.boxes import Box, Place, translate
from shardinit.recipe.operators import leaves
from shardinit.recipe.replay import evaluate
from shardinit.recipe.steps import (
    Call,
    Elementwise,
    Unwritten,
    View,
    Whole,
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


class Hole(NamedTuple):
    place: Place  # in the tensor, were it contiguous
    reason: str | None


def holes(view: View) -> list[Hole]:
    found = _possible_holes(view) if view.traits.has_holes else []
    return [] if found and _are_overwritten(view) else found


def _are_overwritten(view: View) -> bool:
    """Whether scattered writes fill every hole. If values only move, two trials tell exactly."""
    steps = [write.step for write in reachable(view) if write.traits.has_holes]
    calls = [step.call for step in steps if isinstance(step, Elementwise | Whole)]
    if not calls or not all(map(_only_moves, calls)) or view.place.numel > _MAX_TRIAL:
        return False
    trials = [evaluate(view, 0, unwritten).contiguous().view(-1) for unwritten in (0, 1)]
    return torch.equal(*(trial.view(torch.uint8) for trial in trials))


def _only_moves(call: Call) -> bool:
    arguments = call.arguments
    controls = leaves([arguments.get(name) for name in _CONTROLS], View)
    return (
        str(call.operator).strip("_") in _SCATTERS
        and not (arguments.get("accumulate") or arguments.get("reduce"))
        and not any(view.traits.needs_seed or view.traits.has_holes for view in controls)
    )


def _possible_holes(view: View) -> list[Hole]:
    """Exact through copies and elementwise steps. Other steps spread a hole over their result."""
    found: list[Hole] = []
    # The third item is the part of the tensor that a hole spoils, once that is past following.
    work: list[tuple[Write, Box, Place | None]] = [(view.state, Box.of(view.place), None)]
    seen = set(work)
    for state, request, spoiled in work:
        for write, boxes in trace(state, request):
            for box in boxes if write.traits.has_holes else ():
                if isinstance(write.step, Unwritten):
                    found.append(Hole(spoiled or box.out, write.step.reason))
                fresh = [item for item in _inputs(write, box, spoiled) if item not in seen]
                seen.update(fresh)
                work += fresh
    return list(dict.fromkeys(found))


def describe_holes(found: list[Hole], shape: tuple[int, ...]) -> str:
    everything = Place.contiguous(shape)
    count = min(everything.numel, sum(hole.place.numel for hole in found))
    if count == everything.numel:
        return f"all {count:,} elements"
    row = everything.strides[0]
    first = min(hole.place.offset for hole in found) // row
    last = max(hole.place.last for hole in found) // row
    noun = "row" if len(shape) > 1 else "element"
    span = f"{noun} {first}" if first == last else f"{noun}s {first}-{last}"
    return span if count == (last - first + 1) * row else f"{count:,} elements among {span}"


def _inputs(write: Write, box: Box, spoiled: Place | None) -> list[tuple[Write, Box, Place | None]]:
    if isinstance(write.step, Whole):
        return [(view.state, Box.of(view.place), spoiled or box.out) for view in write.inputs]
    return [
        (view.state, part, spoiled)
        for view in write.inputs
        for part in translate(box, write.region, view.place.expand(write.region.shape))
    ]
