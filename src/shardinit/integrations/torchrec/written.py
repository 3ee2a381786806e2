"""The values that set-up code, or an earlier `load`, has left in each table.

They are the recorded ones, with two corrections. TorchRec's own fill becomes the table's `init_fn`,
drawn under the table's name. And a BF16 table, which TorchRec builds in FP16, stays in BF16.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from shardinit._torch import map_leaves, operator, version
from shardinit.deferred import defer, recipe_of
from shardinit.errors import ConfigError
from shardinit.integrations.torchrec.first_fill import FirstFill, fill_id_of
from shardinit.integrations.torchrec.tables import Table
from shardinit.materializing import meta_tensors
from shardinit.model import ModelTensor
from shardinit.recipe import (
    Call,
    Copy,
    DrawName,
    FullTensorOp,
    Literal,
    Load,
    Recipe,
    Renamer,
    Reseeder,
    Task,
    TensorSpec,
    View,
    Write,
    reachable,
    unwritten_parts,
)
from shardinit.recording import current_recording


class WrittenTables(Renamer):
    """Copies recipes, with a table's `init_fn` in the place of each `FirstFill`."""

    def __init__(self, weights: Mapping[Table, ModelTensor]) -> None:
        super().__init__("")
        self._recorded = {table: recipe_of(weight.slots) for table, weight in weights.items()}
        # A deep copy of a collection has the same ids. It shares the original's fill, and so gets
        # its values, unless `prefix` has made it another write.
        self._by_id = {fill_id_of(table.holder): table for table in reversed(list(weights))}
        self._by_write: dict[Write, Table] = {}
        for table, recipe in self._recorded.items():
            for write, fill in _first_fills(recipe).items():
                if fill.fill_id == fill_id_of(table.holder):
                    self._by_write.setdefault(write, table)

    def recipe(self, table: Table) -> Recipe:
        """Return what `table` holds now. After a write that was not recorded, it is lost."""
        if (recorded := self._recorded[table]) is None:
            if _was_written_on_meta(table):
                return Recipe.lost(table.holder.weight, "written to on meta, outside defer")
            return table.recipe
        if recorded.shape != table.recipe.shape:
            raise ConfigError(
                f"Table {table.draw_name!r} has a weight of shape {list(recorded.shape)}, but "
                f"TorchRec shards the {list(table.recipe.shape)} of its config. Make them equal."
            )
        if (fill := _only_fill(recorded.view)) and (values := self._init_fn_for(fill)):
            return values.cast(table.recipe.dtype)
        view = self._view(recorded.view)
        if (view.dtype, table.recipe.dtype) == (torch.float16, torch.bfloat16):
            view = View(_InBfloat16().state(view.state), view.region)
        if (gaps := unwritten_parts(view)) and not any(gap.reason for gap in gaps):
            view = _on_top_of(table.recipe, view)  # built on meta outside defer, and then edited
        return Recipe(view).cast(table.recipe.dtype)

    def update_readers(self, dense: nn.Module) -> None:
        """Make the dense tensors that were computed from a table follow its `init_fn` too."""
        views = {
            target.tensor: self._view(recipe.view)
            for target in meta_tensors(dense)
            if (recipe := recipe_of(target.slots)) and _first_fills(recipe)
        }

        def write(_: nn.Module) -> None:
            for tensor, view in views.items():
                current_recording().assign(tensor, view)

        if views:
            defer(write, dense)

    def _view(self, view: View) -> View:
        return View(self.state(view.state), view.region)

    def _write(self, write: Write) -> Task[Write]:
        if write not in self._copies and (values := self._init_fn_for(write)):
            assert isinstance(write.step, FirstFill)
            assert write.previous is not None
            step = dataclasses.replace(write.step, source=values.view)
            previous = yield self._write(write.previous)
            self._copies[write] = Write(write.dtype, write.region, step, previous)
        return (yield from super()._write(write))

    def _draw_name(self, draw_name: DrawName) -> DrawName:
        return draw_name

    def _init_fn_for(self, write: Write) -> Recipe | None:
        """Return the `init_fn` recipe that replaces `write`, or None if it stays as recorded."""
        if not isinstance(fill := write.step, FirstFill):
            return None
        table = self._by_write.get(write) or self._by_id.get(fill.fill_id)
        if table is None or table.recipe.shape != write.region.shape:
            return None
        if not (seeded := Recipe(fill.source).seeded()):
            return table.recipe
        if any(isinstance(each, Literal) for each in seeded):  # the code has read torch's values
            return None
        return _under_seed(table.recipe, seeded[0])


class _InBfloat16(Renamer):
    """Copies a graph with bfloat16 in the place of float16, whose range is smaller."""

    def __init__(self) -> None:
        super().__init__("")
        self._retyped: dict[Write, Write] = {}

    def _write(self, write: Write) -> Task[Write]:
        if write not in self._retyped:
            new = write if write.previous is None else (yield from super()._write(write))
            if write.dtype == torch.float16:
                step = Copy(View(write, write.region)) if _gives_bits(write) else new.step
                new = Write(torch.bfloat16, new.region, step, new.previous)
            self._retyped[write] = new
        return self._retyped[write]

    def _call(self, call: Call, views: dict[View, View]) -> Any:
        if call not in self._copies and not _reads_bits(call):
            arguments = map_leaves(call.arguments, View, views.__getitem__)
            arguments = map_leaves(arguments, TensorSpec, _retyped_spec)
            arguments = map_leaves(arguments, torch.dtype, _retyped_dtype)
            results = tuple(map(_retyped_spec, call.results))
            self._copies[call] = dataclasses.replace(call, arguments=arguments, results=results)
        return self._copies.get(call, call)

    def _draw_name(self, draw_name: DrawName) -> DrawName:
        return draw_name


def _retyped_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == torch.float16 else dtype


def _retyped_spec(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.shape, _retyped_dtype(spec.dtype))


def _reads_bits(call: Call) -> bool:
    return call.operator == operator(torch.ops.aten.view.dtype)


def _gives_bits(write: Write) -> bool:
    """Return whether the write's values exist only as float16 bits, and have to be cast."""
    step = write.step
    return isinstance(step, Load | Literal) or (
        isinstance(step, FullTensorOp) and _reads_bits(step.call)
    )


def _first_fills(recipe: Recipe | None) -> dict[Write, FirstFill]:
    writes = reachable(recipe.view) if recipe else ()
    return {write: write.step for write in writes if isinstance(write.step, FirstFill)}


def _only_fill(view: View) -> Write | None:
    """Return the `FirstFill` that `view` is, or that it is a copy or a cast of as a whole."""
    while len(view.live) == 1 and (write := view.live[0]).region == view.region:
        if isinstance(write.step, FirstFill):
            return write
        if not isinstance(write.step, Copy) or write.step.source.region.shape != view.region.shape:
            break
        view = write.step.source
    return None


def _under_seed(recipe: Recipe, first: Any) -> Recipe:
    """Return `recipe`, with its unseeded draws named after the seeded draw `first`."""
    names: dict[Any, Any] = {
        draw: DrawName(f"{first.text}+{first.start}#{number}", origin=first.origin)
        for number, draw in enumerate(recipe.draws())
        if draw.origin is None
    }
    return Recipe(View(Reseeder(names).state(recipe.view.state), recipe.view.region))


def _on_top_of(below: Recipe, view: View) -> View:
    """Return the writes to `view`, made to a tensor that holds `below`."""
    writes, state = [], view.state
    while state.previous is not None:
        writes.append(state)
        state = state.previous
    state = Write(view.dtype, view.region, Copy(below.view), state)
    for write in reversed(writes):
        state = Write(write.dtype, write.region, write.step, state)
    return View(state, view.region)


def _was_written_on_meta(table: Table) -> bool:
    """Return whether the weight has had more writes than TorchRec's constructor makes."""
    writes = version(table.holder.weight) - 1  # torch's own `reset_parameters`
    if not isinstance(table.holder, nn.Embedding):
        return isinstance(table.holder, nn.EmbeddingBag) and writes > 0
    if writes <= 1:  # an EmbeddingCollection runs `init_fn` on meta too
        return False
    probe = torch.empty_like(table.holder.weight)
    table.init_fn(probe)
    return writes > version(probe)
