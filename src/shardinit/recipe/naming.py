"""The rule that names a draw. It is part of the stream: docs/reference/stream.md states it."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardinit._torch import map_leaves
from shardinit.layout import CopyRequest, split
from shardinit.recipe.skipping import Bounds
from shardinit.recipe.steps import (
    BlockwiseOp,
    Call,
    Copy,
    Draw,
    DrawName,
    Elementwise,
    FullTensorOp,
    Literal,
    Seeded,
    View,
    Wrapped,
    Write,
    reachable,
    skip_misses,
)
from shardinit.recipe.trampoline import Task, run_task

_ORDER = operator.attrgetter("order")


def name_draws(tensors: Sequence[tuple[str, View]]) -> None:
    """Name each new draw after the first of `tensors` that depends on it."""
    draw_names = [
        {each for write in reachable(view, _history) if (each := write.draw_name) is not None}
        for _, view in tensors
    ]
    taken = {draw_name.text for found in draw_names for draw_name in found}
    for (name, _), found in zip(tensors, draw_names, strict=True):
        text, number = name, 0
        for draw_name in sorted(found, key=_ORDER):
            if draw_name.text is None:
                while text in taken:
                    text = f"{name}#{(number := number + 1)}"
                draw_name.text = text
                taken.add(text)


def _history(view: View) -> Iterator[Write]:
    """The writes that touch `view`, back to the last one that covers it alone.

    Unlike `View.live`, this must never get cleverer, or values would change.
    """
    if view.live == (view.state,) and view.region == view.state.region:
        yield view.state
        return
    state, wanted = view.state, Bounds.of(view.region)
    while view.region.numel and (state := skip_misses(state, wanted)).previous is not None:
        inside, outside = split(CopyRequest(view.region, view.region), state.region)
        if inside:
            yield state
        if not outside:
            return
        state = state.previous


class Renamer:
    """Copies a graph with a prefix before each draw's name, and keeps shared nodes shared.

    A draw that the code seeded is not named after a tensor, and keeps its name.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._copies: dict[Write | Call | DrawName, Any] = {}

    def state(self, state: Write) -> Write:
        return run_task(self._write(state))

    def _write(self, write: Write) -> Task[Write]:
        if write.previous is None:
            return write
        if write not in self._copies:
            views = {}
            for view in write.inputs:
                views[view] = View((yield self._write(view.state)), view.region)
            match step := write.step:
                case Draw(key=DrawName() as draw_name):
                    key = self._draw_name(draw_name)
                    start = step.stream.offset - draw_name.start + key.start
                    step = Draw(
                        step.distribution, key, step.stream._replace(offset=start), step.fans
                    )
                case Literal():
                    step = self._literal(step)
                case Wrapped():
                    step = Wrapped(step.spec, {n: views[v] for n, v in step.inner.items()})
                case Copy():
                    step = dataclasses.replace(step, source=views[step.source])
                case Elementwise() | BlockwiseOp() | FullTensorOp():
                    step = dataclasses.replace(step, call=self._call(step.call, views))
            previous = yield self._write(write.previous)
            self._copies[write] = Write(write.dtype, write.region, step, previous)
        return self._copies[write]  # type: ignore[no-any-return]

    def _call(self, call: Call, views: dict[View, View]) -> Any:
        arguments = map_leaves(call.arguments, View, views.__getitem__)
        draw_name = call.draw_name and self._draw_name(call.draw_name)
        copy = dataclasses.replace(call, arguments=arguments, draw_name=draw_name)
        return self._copies.setdefault(call, copy)

    def _literal(self, literal: Literal) -> Literal:
        return literal

    def _draw_name(self, draw_name: DrawName) -> Any:
        if draw_name.text is None or draw_name.origin is not None:
            return draw_name
        return self._copies.setdefault(
            draw_name, dataclasses.replace(draw_name, text=f"{self._prefix}.{draw_name.text}")
        )


class Reseeder(Renamer):
    """Copies a graph with other seeded draws and literals in the place of some."""

    def __init__(self, replacements: Mapping[Seeded, Seeded]) -> None:
        super().__init__("")
        self._replacements: Mapping[Seeded, Any] = replacements

    def _literal(self, literal: Literal) -> Literal:
        replacement: Literal = self._replacements.get(literal, literal)
        return replacement

    def _draw_name(self, draw_name: DrawName) -> Any:
        return self._replacements.get(draw_name, draw_name)
