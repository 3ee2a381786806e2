"""What a recording is made of: the writes to a storage, and the step behind each write.

A `Write` is the state of a storage: one step, put into one region, on top of the state before.
A `View` is a tensor at one moment. Steps read views, so the whole is a graph without cycles.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardinit.recipe.boxes import Box, Place, split
from shardinit.recipe.operators import Operator, leaves
from shardinit.stream import Distribution


@dataclass(eq=False, slots=True)
class Label:
    """Stands for one draw. It is named once, when the recording ends."""

    name: str | None = None
    order: int = field(default_factory=itertools.count().__next__, repr=False)


class Traits(NamedTuple):
    """What is known of a step without running it."""

    is_random: bool = False
    needs_seed: bool = False
    has_holes: bool = False  # some element that it reads was never written
    calls: frozenset["Call"] = frozenset()  # the whole-tensor results that it reads
    tiles: int = 0  # at most this many scratch tiles go into one tile of it

    @staticmethod
    def join(parts: Iterable["Traits"], tiles: Callable[[Iterable[int]], int]) -> "Traits":
        random, seed, holes, calls, counts = zip(Traits(), *parts, strict=True)
        return Traits(any(random), any(seed), any(holes), frozenset().union(*calls), tiles(counts))


class Blank(NamedTuple):
    """A tensor's shape and dtype: an `out=` argument, or a result."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a torch op, with a `View` or a `Blank` in place of each tensor."""

    operator: Operator
    arguments: dict[str, Any]
    results: tuple[Blank, ...]
    default_dtype: torch.dtype
    line: str
    label: Label | None = None
    order: int = field(default_factory=itertools.count().__next__, repr=False)

    @functools.cached_property
    def inputs(self) -> tuple["View", ...]:
        return tuple(leaves(self.arguments, View))

    @functools.cached_property
    def traits(self) -> Traits:
        own = Traits(self.label is not None, self.label is not None, tiles=len(self.inputs))
        return Traits.join([own, *(view.traits for view in self.inputs)], sum)


@dataclass(frozen=True, eq=False, slots=True)
class Unwritten:
    """No values. With a `reason`, there were some, but the recording did not see them."""

    reason: str | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Constant:
    value: bool | int | float | complex

    @property
    def is_zero(self) -> bool:
        """Whether all its bits are zero, which those of -0.0 are not."""
        return repr(self.value) in ("0", "0.0", "False")


@dataclass(frozen=True, eq=False, slots=True)
class Literal:
    values: torch.Tensor


@dataclass(frozen=True, eq=False, slots=True)
class Draw:
    distribution: Distribution
    key: Label | int  # an int where the constructor passed a key of its own
    stream: Place


@dataclass(frozen=True, eq=False, slots=True)
class Copy:
    """Broadcasts `source`, and rounds it if the dtypes differ."""

    source: "View"


@dataclass(frozen=True, eq=False, slots=True)
class Elementwise:
    call: Call


@dataclass(frozen=True, eq=False, slots=True)
class Whole:
    """Result number `index` of a call that needs its inputs whole."""

    call: Call
    index: int


Step = Unwritten | Constant | Literal | Draw | Copy | Elementwise | Whole


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Write:
    dtype: torch.dtype
    region: Place
    step: Step
    previous: "Write | None"  # None at the bottom, which lies under every element
    traits: Traits = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "traits", _traits(self.step))

    @staticmethod
    def nothing(dtype: torch.dtype, reason: str | None = None) -> "Write":
        return Write(dtype, Place(0, (0,), (1,)), Unwritten(reason), None)

    @property
    def inputs(self) -> tuple["View", ...]:
        if isinstance(self.step, Elementwise | Whole):
            return self.step.call.inputs
        return (self.step.source,) if isinstance(self.step, Copy) else ()

    @property
    def label(self) -> Label | None:
        if isinstance(self.step, Draw) and isinstance(self.step.key, Label):
            return self.step.key
        return self.step.call.label if isinstance(self.step, Whole) else None


@dataclass(frozen=True, eq=False, repr=False)
class View:
    state: Write
    place: Place

    @staticmethod
    def of(step: Step, shape: tuple[int, ...], dtype: torch.dtype) -> "View":
        """A new tensor that holds the values of `step`."""
        place = Place.contiguous(shape)
        return View(Write(dtype, place, step, Write.nothing(dtype)), place)

    @property
    def dtype(self) -> torch.dtype:
        return self.state.dtype

    @functools.cached_property
    def live(self) -> tuple[Write, ...]:
        """The writes that give at least one element its value, newest first."""
        return tuple(write for write, _ in trace(self.state, Box(self.place, self.place)))

    @functools.cached_property
    def traits(self) -> Traits:
        if len(self.live) == 1:
            return self.live[0].traits
        return Traits.join((write.traits for write in self.live), max)


def trace(state: Write, box: Box) -> Iterator[tuple[Write, list[Box]]]:
    """Give each element of `box` to the last write that reached it, so dead values cost nothing."""
    # With each part, the span of storage that it lies in: most writes miss most parts.
    remaining = {box: (box.index.offset, box.index.last)} if box.index.numel else {}
    while remaining and state.previous is not None:
        first, last = state.region.offset, state.region.last
        reached = []
        for part in [p for p, (low, high) in remaining.items() if low <= last and first <= high]:
            inside, outside = split(part, state.region)
            if inside:
                reached += inside
                del remaining[part]
                remaining |= {rest: (rest.index.offset, rest.index.last) for rest in outside}
        if reached:
            yield state, reached
        state = state.previous
    if remaining:
        yield state, list(remaining)


def reachable(
    view: View, writes_of: Callable[[View], Iterable[Write]] = lambda view: view.live
) -> list[Write]:
    """Every write behind `view`, once each, in an order that depends on the graph's shape alone."""
    found = dict.fromkeys(writes_of(view))
    queue = list(found)
    for write in queue:
        for source in write.inputs:
            fresh = [earlier for earlier in writes_of(source) if earlier not in found]
            found.update(dict.fromkeys(fresh))
            queue += fresh
    return queue


def _traits(step: Step) -> Traits:
    match step:
        case Unwritten():
            return Traits(has_holes=True)
        case Draw():
            return Traits(is_random=True, needs_seed=isinstance(step.key, Label))
        case Copy():
            return step.source.traits._replace(tiles=step.source.traits.tiles + 1)
        case Elementwise():
            return step.call.traits
        case Whole():
            return step.call.traits._replace(calls=frozenset([step.call]), tiles=0)
    return Traits()
