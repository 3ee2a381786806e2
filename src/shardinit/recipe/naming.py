"""The rule that names a draw. It is part of the stream: docs/recording.md states it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from shardinit.recipe.boxes import Box, split
from shardinit.recipe.operators import replace
from shardinit.recipe.steps import (
    Call,
    Copy,
    Draw,
    Elementwise,
    Label,
    View,
    Whole,
    Write,
    reachable,
)
from shardinit.recipe.tasks import Task, run


def name_draws(tensors: Sequence[tuple[str, View]]) -> None:
    """Name each new draw after the first of `tensors` that depends on it."""
    labels = [
        {write.label for write in reachable(view, _history) if write.label is not None}
        for _, view in tensors
    ]
    taken = {label.name for found in labels for label in found}
    for (name, _), found in zip(tensors, labels, strict=True):
        spellings = (f"{name}#{n}" if n else name for n in itertools.count())
        for label in sorted(found, key=lambda label: label.order):
            if label.name is None:
                label.name = next(spelling for spelling in spellings if spelling not in taken)
                taken.add(label.name)


def _history(view: View) -> Iterator[Write]:
    """The writes that touch `view`, back to the last one that covers it alone.

    Unlike `View.live`, this must never get cleverer, or values would change.
    """
    state = view.state
    while state.previous is not None and view.place.numel:
        inside, outside = split(Box(view.place, view.place), state.region)
        if inside:
            yield state
        if not outside:
            return
        state = state.previous


class Renamer:
    """Copies writes with a prefix on each named draw. What they shared, the copies share."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._copies: dict[Write | Call | Label, Any] = {}

    def state(self, state: Write) -> Write:
        return run(self._write(state))

    def _write(self, write: Write) -> Task[Write]:
        if write.previous is None:
            return write
        if write not in self._copies:
            views = {}
            for view in write.inputs:
                views[view] = View((yield self._write(view.state)), view.place)
            match step := write.step:
                case Draw(key=Label() as label):
                    step = dataclasses.replace(step, key=self._label(label))
                case Copy():
                    step = Copy(views[step.source])
                case Elementwise() | Whole():
                    step = dataclasses.replace(step, call=self._call(step.call, views))
            previous = yield self._write(write.previous)
            self._copies[write] = Write(write.dtype, write.region, step, previous)
        return self._copies[write]  # type: ignore[no-any-return]

    def _call(self, call: Call, views: dict[View, View]) -> Any:
        arguments = replace(call.arguments, View, views.__getitem__)
        label = call.label and self._label(call.label)
        copy = dataclasses.replace(call, arguments=arguments, label=label)
        return self._copies.setdefault(call, copy)

    def _label(self, label: Label) -> Any:
        if label.name is None:
            return label
        return self._copies.setdefault(label, Label(f"{self._prefix}.{label.name}", label.order))
