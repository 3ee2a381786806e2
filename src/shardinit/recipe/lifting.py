"""Between the recipe of a plain shard's local tensor and that of its global tensor.

Code that builds such a shard works on its local shape. To *lift* its values is to find the global
tensor whose windows they stand for:

- Windows that were cut from one tensor of the global shape stand for that tensor.
- A constant stands for the same constant, and a draw for the draw of that name on the global shape.
- An elementwise op stands for the same op on its lifted inputs.

Nothing else has one meaning in every layout.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from shardinit._torch import map_leaves
from shardinit.layout import CopyRequest, PlainShard, StridedRegion, translate
from shardinit.recipe.steps import (
    BlockwiseOp,
    Constant,
    Copy,
    Draw,
    DrawName,
    Elementwise,
    FullTensorOp,
    TensorSpec,
    Unwritten,
    View,
    Write,
    reachable,
    trace,
)
from shardinit.recipe.trampoline import Task, run_task

# For each window, requests whose `out` is in the contiguous global tensor.
_Part = tuple[int, CopyRequest]
_Parts = tuple[_Part, ...]
_Lifted = View | str  # or why there is none

_LOCAL = "it is a shard, and its values were computed for its local shape"
_SEEDED = "it is a shard, and was drawn on its local shape from a seed that the code set"
_SCALED = "it is a shard, and its draw was scaled by the fans of its local shape"


def lift(local: View, shard: PlainShard) -> View:
    """Return the global values that `local` stands for. If there are none, they are lost."""
    lifter = _Lifter(shard, local)
    parts = tuple(
        (number, CopyRequest(lifter.whole.window(*window), region))
        for number, (window, region) in enumerate(shard.windows_in(local.region))
    )
    result = run_task(lifter.lifted({local.state: parts})) if parts else "it holds no window"
    if isinstance(result, str):
        return View(Write.nothing(local.dtype, result), lifter.whole)
    return result


def cut(whole: View, shard: PlainShard, local: View) -> Write:
    """Return the state of `local` once its windows are overwritten with those of `whole`."""
    if whole.region != StridedRegion.contiguous(shard.global_shape):  # where `lift` looks first
        whole = View.of(Copy(whole), shard.global_shape, whole.dtype)
    state = local.state
    for window, region in shard.windows_in(local.region):
        source = View(whole.state, whole.region.window(*window))
        state = Write(local.dtype, region, Copy(source), state)
    return state


class _Lifter:
    """Follows a shard's windows back through the graph."""

    def __init__(self, shard: PlainShard, local: View) -> None:
        self.whole = StridedRegion.contiguous(shard.global_shape)
        self._local = StridedRegion.contiguous(local.region.shape)
        self._windows = [(self.whole.window(*w), at) for w, at in shard.windows_in(self._local)]
        self._known: dict[object, _Lifted] = {}
        # If it was filled on its own shape, what lies beside it in a flat buffer is no part of it.
        is_filled = any(w.region == local.region and type(w.step) is not Copy for w in local.live)
        self._own = local.state if is_filled and shard.numel < self.whole.numel else None

    def lifted(self, wanted: Mapping[Write, _Parts]) -> Task[_Lifted]:
        """Return the global tensor whose windows are the `wanted` parts of some states."""
        if (key := tuple(wanted.items())) not in self._known:
            self._known[key] = self._cut_from(wanted) or (yield self._from_steps(wanted))
        return self._known[key]

    def _cut_from(self, wanted: Mapping[Write, _Parts]) -> View | None:
        """Return the tensor that has these parts in the places of the windows, if there is one."""
        (state, parts), *others = wanted.items()
        for region in () if others or state is self._own else self._candidates(parts):
            is_match = region.offset >= 0 and all(_is_at(p, self.whole, region) for _, p in parts)
            if is_match and not (view := View(state, region)).traits.has_unwritten:
                return view if region.is_nested or not self._is_statistic(view) else None
        return None

    def _candidates(self, parts: _Parts) -> Iterator[StridedRegion]:
        yield self.whole
        shape = self.whole.shape
        for _, (out, source) in parts[:1]:
            yield self.whole._replace(offset=source.offset - out.offset)
            # One element does not show the stride of its dim.
            if out.strides == self.whole.strides and all(
                n > 1 or size == 1 for n, size in zip(out.shape, shape, strict=True)
            ):
                index = (out.offset // s % n for s, n in zip(out.strides, shape, strict=True))
                start = source.offset_of([-at for at in index])
                yield StridedRegion(start, shape, source.strides)

    def _from_steps(self, wanted: Mapping[Write, _Parts]) -> Task[_Lifted]:
        writes: dict[Write, _Parts] = {}
        for state, parts in wanted.items():
            for number, part in parts:
                for write, found in trace(state, part):
                    writes[write] = (*writes.get(write, ()), *((number, each) for each in found))
        first, *others = writes
        steps, dtype = [write.step for write in writes], first.dtype
        if unwritten := [step for step in steps if isinstance(step, Unwritten)]:
            return View(Write.nothing(dtype, unwritten[0].reason), self.whole)
        if any(write.dtype != dtype for write in others):
            return _LOCAL
        if all(type(step) is Constant for step in steps) and len(set(map(repr, steps))) == 1:
            return View.of(first.step, self.whole.shape, dtype)
        if all(type(step) is Copy for step in steps):
            sources: dict[Write, _Parts] = {}
            for write, parts in writes.items():
                (source,) = write.inputs
                earlier = sources.get(source.state, ())
                sources[source.state] = earlier + _moved(parts, write, source.region)
            result: _Lifted = yield self.lifted(sources)
            if isinstance(result, str) or result.dtype == dtype:
                return result
            return View.of(Copy(result), self.whole.shape, dtype)
        if all(type(step) is Draw for step in steps):
            return self._draw(writes)
        if isinstance(first.step, Elementwise) and not others:
            return (yield from self._elementwise(first, first.step, writes[first]))
        return _LOCAL

    def _draw(self, writes: Mapping[Write, _Parts]) -> _Lifted:
        draws = {write: write.step for write in writes if isinstance(write.step, Draw)}
        if len({(draw.key, draw.distribution) for draw in draws.values()}) > 1:
            return f"{_LOCAL}, in several draws"
        write, draw = next(iter(draws.items()))
        name = draw.key if isinstance(draw.key, DrawName) else DrawName()
        parts = [part for w, each in draws.items() for part in _moved(writes[w], w, each.stream)]
        local = self._local._replace(offset=name.start)
        is_local = draw.stream.numel == local.numel and all(
            _is_at(part, window, at._replace(offset=at.offset + local.offset))
            for number, part in parts
            for window, at in [self._windows[number]]
        )
        if is_local and name.origin is not None:
            return _SEEDED
        if is_local and draw.fans is not None and not draw.fans.hold_for(self.whole.shape):
            return _SCALED
        if is_local:
            places: object = self._windows
        elif all(_is_at(part, self.whole, self.whole) for _, part in parts):
            places = None
        elif draw.key is name and _are_other_windows(parts, draw.stream, self.whole):
            places = parts
        else:
            return _LOCAL
        if places is not None and draw.key is name:  # so that `materialize` finds any other use
            draw = dataclasses.replace(
                draw, key=dataclasses.replace(name, lifted_as=(name, places))
            )
        stream = self.whole._replace(offset=name.start if places is parts else 0)
        return View.of(dataclasses.replace(draw, stream=stream), self.whole.shape, write.dtype)

    def _is_statistic(self, view: View) -> bool:
        """Return whether `view` depends on an op that reads a tensor of the local shape whole."""
        return self._local.shape != self.whole.shape and any(
            source.region.shape == self._local.shape
            for write in reachable(view)
            if isinstance(write.step, BlockwiseOp | FullTensorOp)
            for source in write.inputs
        )

    def _elementwise(self, write: Write, step: Elementwise, parts: _Parts) -> Task[_Lifted]:
        inputs: dict[View, _Lifted] = {}
        for view in write.inputs:
            if not view.region.shape:  # torch promotes the dtype of a scalar in its own way
                inputs[view] = _LOCAL if self._is_statistic(view) else view
            else:
                inputs[view] = yield self.lifted({view.state: _moved(parts, write, view.region)})
            if isinstance(inputs[view], str):
                return inputs[view]

        def resized(spec: TensorSpec) -> TensorSpec:
            return spec._replace(shape=self.whole.shape)

        arguments = map_leaves(step.call.arguments, View, inputs.__getitem__)
        call = dataclasses.replace(
            step.call,
            arguments=map_leaves(arguments, TensorSpec, resized),
            results=tuple(map(resized, step.call.results)),
        )
        return View.of(Elementwise(call), self.whole.shape, write.dtype)


def _moved(parts: _Parts, write: Write, source: StridedRegion) -> _Parts:
    """Readdress parts of `write` to the elements of `source` that they come from."""
    target = source.expand(write.region.shape)
    return tuple((n, each) for n, part in parts for each in translate(part, write.region, target))


def _is_at(part: CopyRequest, region: StridedRegion, target: StridedRegion) -> bool:
    """Return whether `part` takes the global elements in `region` from the same in `target`."""
    return all(
        actual.expand(actual.shape) == expected.expand(expected.shape)
        for actual, expected in translate(CopyRequest(part.source, part.out), region, target)
    )


def _are_other_windows(parts: Sequence[_Part], stream: StridedRegion, whole: StridedRegion) -> bool:
    """Return whether `parts` are blocks of a draw on the global shape, in other places."""
    return (stream.shape, stream.strides) == (whole.shape, whole.strides) and all(
        source.expand(source.shape).strides == out.expand(out.shape).strides
        for _, (out, source) in parts
    )
