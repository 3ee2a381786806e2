"""Find the elements of a tensor that nothing gives a value."""

from typing import NamedTuple

from shardinit.recipe.boxes import Box, Place, translate
from shardinit.recipe.steps import Unwritten, View, Whole, Write, trace


class Hole(NamedTuple):
    place: Place  # in the tensor, were it contiguous
    reason: str | None


def holes(view: View) -> list[Hole]:
    """Exact through copies and elementwise steps. Other steps spread a hole over their result."""
    if not view.traits.has_holes:
        return []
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
