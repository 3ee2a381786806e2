"""The graph: steps, the writes that store their values, and the views that steps read."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import torch

from shardinit._torch import Operator, WrapperSpec, leaves
from shardinit.init import UsedFans
from shardinit.layout import CopyRequest, StridedRegion, split
from shardinit.recipe.skipping import Bounds
from shardinit.sources import LazyTensor
from shardinit.stream import Distribution


@dataclass(eq=False, slots=True)
class DrawName:
    """The name of one draw. Unless the code seeded it, its text is set when the recording ends."""

    text: str | None = None
    order: int = field(default_factory=itertools.count().__next__, repr=False)
    origin: str | None = None  # the name of the seed that the code set for it
    start: int = 0  # its first element's index, among the draws of one seed that share a text
    lacks_torchs_values: bool = False  # a seeded buffer needs those, and they could not be made
    lifted_as: object = None  # for a plain shard: the recorded draw, and where its elements went


class Traits(NamedTuple):
    """What is known of a step without running it."""

    is_random: bool = False
    needs_seed: bool = False  # a draw with a key of its own is random, but needs none
    is_saved: bool = False  # it depends on a checkpoint
    has_unwritten: bool = False  # some element that it reads was never written
    calls: frozenset["Call"] = frozenset()  # the ops on full tensors whose results it reads
    chunks: int = 0  # at most this many scratch chunks go into one chunk of it

    @staticmethod
    def join(parts: Iterable["Traits"], chunks: Callable[[Iterable[int]], int]) -> "Traits":
        random, seed, saved, unwritten, calls, counts = zip(Traits(), *parts, strict=True)
        flags = any(random), any(seed), any(saved), any(unwritten)
        return Traits(*flags, frozenset().union(*calls), chunks(counts))


_NAMED_DRAW = Traits(is_random=True, needs_seed=True)
_SAVED = Traits(is_saved=True)


class TensorSpec(NamedTuple):
    """A tensor's shape and dtype: an `out=` argument, or a result."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a torch op, with a `View` or a `TensorSpec` in place of each tensor."""

    operator: Operator
    arguments: dict[str, Any]
    results: tuple[TensorSpec, ...]
    default_dtype: torch.dtype
    line: str
    draw_name: DrawName | None = None
    order: int = field(default_factory=itertools.count().__next__, repr=False)

    @functools.cached_property
    def inputs(self) -> tuple["View", ...]:
        return tuple(leaves(self.arguments, View))

    @functools.cached_property
    def traits(self) -> Traits:
        own = Traits(
            self.draw_name is not None, self.draw_name is not None, chunks=len(self.inputs)
        )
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
    """Values that were in memory during the recording."""

    values: torch.Tensor
    origin: str | None = None  # the name of the code's own seed, if torch drew them from one


@dataclass(frozen=True, eq=False, slots=True)
class Load:
    tensor: LazyTensor


@dataclass(frozen=True, eq=False, slots=True)
class Draw:
    distribution: Distribution
    key: DrawName | int  # an int where the constructor passed a key of its own
    stream: StridedRegion  # each element's global index in the draw
    fans: UsedFans | None = None  # those that an initialiser scaled it by


@dataclass(frozen=True, eq=False, slots=True)
class Copy:
    """Broadcasts `source`, and rounds it if the dtypes differ."""

    source: "View"


@dataclass(frozen=True, eq=False, slots=True)
class Elementwise:
    call: Call


@dataclass(frozen=True, eq=False, slots=True)
class BlockwiseOp:
    """A call whose result is computed in blocks, each from a slice of its inputs.

    The blocks are the same whatever the window, so the order of each sum is too.
    """

    call: Call
    block: tuple[int, ...]
    # For each dim of each input: the dim of the result that it follows, or None if all is read.
    follows: tuple[tuple[int | None, ...], ...]


@dataclass(frozen=True, eq=False, slots=True)
class Lookup(BlockwiseOp):
    """A gather along one dim. It only moves values, so each window is a block of its own."""

    block: tuple[int, ...] = ()
    follows: tuple[tuple[int | None, ...], ...] = ()


@dataclass(frozen=True, eq=False, slots=True)
class FullTensorOp:
    """Result number `index` of a call that needs all of each input, at once or streamed."""

    call: Call
    index: int


@dataclass(frozen=True, eq=False, slots=True)
class Wrapped:
    """A tensor subclass, such as a quantised weight. Only its inner tensors can be replayed."""

    spec: WrapperSpec
    inner: dict[str, "View"]


Seeded = DrawName | Literal  # with an `origin`: what follows from a seed that the code set
OpStep = Elementwise | BlockwiseOp | FullTensorOp
Step = Unwritten | Constant | Literal | Load | Draw | Copy | OpStep | Wrapped


class Write:
    """The state of a storage: `step`, put into `region`, on top of the state before.

    Like a `View`, it never changes. Each tensor makes several, and a frozen dataclass is slow to
    make.
    """

    __slots__ = ("dtype", "previous", "region", "run", "step", "traits")

    def __init__(
        self, dtype: torch.dtype, region: StridedRegion, step: Step, previous: "Write | None"
    ) -> None:
        self.dtype: Final = dtype
        self.region: Final = region
        self.step: Final = step
        self.previous: Final = previous  # None for the first state, whose step covers every element
        self.traits: Final[Traits] = _traits(step)
        is_deep = previous is not None and previous.previous is not None
        self.run: Final[_Run | None] = _run_ending_in(self) if is_deep else None

    @staticmethod
    def nothing(dtype: torch.dtype, reason: str | None = None) -> "Write":
        return Write(dtype, StridedRegion(0, (0,), (1,)), Unwritten(reason), None)

    @property
    def inputs(self) -> tuple["View", ...]:
        if isinstance(step := self.step, Copy):
            return (step.source,)
        if isinstance(step, OpStep):
            return step.call.inputs
        return tuple(step.inner.values()) if isinstance(step, Wrapped) else ()

    @property
    def draw_name(self) -> DrawName | None:
        if isinstance(self.step, Draw) and isinstance(self.step.key, DrawName):
            return self.step.key
        return self.step.call.draw_name if isinstance(self.step, FullTensorOp) else None


blank = functools.cache(Write.nothing)
"""The state of a new storage. Sharing it saves three objects for each tensor."""


class _Run(NamedTuple):
    """The last `length` writes to a storage, their bounds, and the state before them."""

    length: int
    bounds: Bounds
    before: Write


def _run_ending_in(write: Write) -> _Run:
    assert write.previous is not None
    bounds, near = Bounds.of(write.region), write.previous.run
    if near and (far := near.before.run) and near.length == far.length:
        return _Run(2 * near.length + 1, bounds.union(near.bounds).union(far.bounds), far.before)
    return _Run(1, bounds, write.previous)


def skip_misses(state: Write, wanted: Bounds) -> Write:
    """Return an earlier state that differs from `state` only outside `wanted`."""
    while (run := state.run) is not None:
        if not run.bounds.misses(wanted):
            break
        state = run.before
    return state


class View:
    """A tensor at one moment."""

    def __init__(self, state: Write, region: StridedRegion) -> None:
        self.state: Final = state
        self.region: Final = region
        if region == state.region and 0 not in region.shape:  # as most are
            self.live, self.traits = (state,), state.traits

    @staticmethod
    def of(step: Step, shape: tuple[int, ...], dtype: torch.dtype) -> "View":
        """Return a new tensor that holds the values of `step`."""
        region = StridedRegion.contiguous(shape)
        return View(Write(dtype, region, step, blank(dtype)), region)

    @property
    def dtype(self) -> torch.dtype:
        return self.state.dtype

    @functools.cached_property
    def live(self) -> tuple[Write, ...]:
        """The writes that give at least one element its value, newest first."""
        return tuple(write for write, _ in trace(self.state, CopyRequest(self.region, self.region)))

    @functools.cached_property
    def traits(self) -> Traits:
        if len(self.live) == 1:
            return self.live[0].traits
        return Traits.join((write.traits for write in self.live), max)


def trace(state: Write, request: CopyRequest) -> Iterator[tuple[Write, list[CopyRequest]]]:
    """Divide `request` among the last writes to its elements. Overwritten values cost nothing."""
    # With each part, its bounds: most writes miss most parts.
    remaining = {request: Bounds.of(request.source)} if request.source.numel else {}
    hull = remaining.get(request)
    while hull is not None and (state := skip_misses(state, hull)).previous is not None:
        first, last = state.region.offset, state.region.last
        reached = []
        for part in [p for p, at in remaining.items() if at.first <= last and first <= at.last]:
            inside, outside = split(part, state.region)
            if inside:
                reached += inside
                del remaining[part]
                remaining |= {rest: Bounds.of(rest.source) for rest in outside}
        if reached:
            yield state, reached
            if len(remaining) <= 8:  # with more, the wider hull costs less than a new one
                hull = functools.reduce(Bounds.union, remaining.values()) if remaining else None
        state = state.previous
    if remaining:
        yield state, list(remaining)


def reachable(
    view: View, writes_of: Callable[[View], Iterable[Write]] = lambda view: view.live
) -> list[Write]:
    """Return each write behind `view` once, in an order that only the graph's shape decides."""
    queue = list(writes_of(view))
    if len(queue) == 1 and not queue[0].inputs:
        return queue
    found = dict.fromkeys(queue)
    for write in queue:
        for source in write.inputs:
            for earlier in writes_of(source):
                if earlier not in found:
                    found[earlier] = None
                    queue.append(earlier)
    return queue


def saved_in(view: View) -> list[LazyTensor]:
    """Return the distinct tensors of checkpoints that `view` depends on."""
    steps = (write.step for write in reachable(view)) if view.traits.is_saved else ()
    loaded = (step.tensor for step in steps if isinstance(step, Load))
    return list(dict.fromkeys(part for saved in loaded for part in saved.made_from or [saved]))


def is_computed(view: View) -> bool:
    """Return whether any step behind `view` does more than move or cast values."""
    return any(isinstance(write.step, OpStep) for write in reachable(view))


def _traits(step: Step) -> Traits:
    match step:
        case Draw():
            return _NAMED_DRAW if isinstance(step.key, DrawName) else Traits(is_random=True)
        case Unwritten():
            return Traits(has_unwritten=True)
        case Wrapped():
            return Traits.join((view.traits for view in step.inner.values()), max)
        case Load():
            return _SAVED
        case BlockwiseOp():
            return step.call.traits._replace(chunks=0)
        case Copy():
            return step.source.traits._replace(chunks=step.source.traits.chunks + 1)
        case Elementwise():
            return step.call.traits
        case FullTensorOp():
            return step.call.traits._replace(calls=frozenset([step.call]), chunks=0)
    return Traits()
