"""Choose each table's recipe: the checkpoint, else what was written to it, else its `init_fn`.

Only headers are read, and the model is not changed.
"""

import functools
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardinit.deferred import Attributes, recipe_of
from shardinit.errors import CheckpointError, RecordingError
from shardinit.formats import CheckpointLike, open_checkpoint
from shardinit.integrations.torchrec.dense import dense_part
from shardinit.integrations.torchrec.id_maps import (
    SavedIdMap,
    id_map_slots,
    loadable,
    saved_id_maps,
)
from shardinit.integrations.torchrec.tables import Table
from shardinit.integrations.torchrec.torchrec_internals import has_ids
from shardinit.integrations.torchrec.written import WrittenTables
from shardinit.materializing import KeyMap, Rules, live_tensors, meta_tensors, plan_loading
from shardinit.messages import listed
from shardinit.model import ModelTensor, Slot, match_tensors, registered_slots, ties
from shardinit.recipe import Copy, Literal, Recipe, View, Write, check_written, unwritten_parts
from shardinit.recording import view_of


@dataclass(frozen=True)
class SparseRecipes:
    """What the tables and id maps will hold, and what that means for the dense parts."""

    tables: dict[Table, Recipe]
    written: WrittenTables
    id_maps: list[SavedIdMap]
    dense_options: dict[str, Any]  # with which `materialize` loads the dense parts
    attributes: Attributes  # extra state, if `materialize` does not set it

    def by_name(self) -> dict[str, Recipe]:
        """Return all that is filled after sharding, by name: tables, then id maps."""
        ids = {name: recipe for id_map in self.id_maps for name, recipe in id_map.buffers.items()}
        return {table.label: recipe for table, recipe in self.tables.items()} | ids


def choose_recipes(
    model: nn.Module,
    tables: list[Table],
    rules: Rules | None,
    checkpoint: CheckpointLike | None,
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
    verify: bool,
) -> SparseRecipes:
    patterns = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
    if checkpoint is None and (key_map is not None or patterns):
        raise ValueError("key_map and allow_missing are for loading. Pass checkpoint= too.")
    weights, id_slots = _weights(model, tables), id_map_slots(model)
    written = WrittenTables(weights)
    recipes = {table: written.recipe(table) for table in tables}
    ids = {slot.name: recipe for slot in id_slots if (recipe := _loaded_ids(slot))}
    options: dict[str, Any] = {}
    attributes: Attributes = []
    if checkpoint is not None:
        checkpoint = open_checkpoint(checkpoint, verify=verify)  # once, for the dense parts too
        dense = _dense_targets(model, tables, rules)
        saved_rows: dict[Table, View] = {}
        with loadable(id_slots), ExitStack() as hooks:
            for table, weight in weights.items():
                may_grow = any(
                    match_tensors(p, model, weight.names, strict=False) for p in patterns
                )
                hook = functools.partial(_take_rows, table, may_grow, checkpoint.name, saved_rows)
                hooks.enter_context(table.holder.register_load_state_dict_pre_hook(hook))
            buffers = [ModelTensor(tuple(tied)) for tied in ties(id_map_slots(model))]
            # All at once, so that one error lists all that is missing.
            targets = [*weights.values(), *buffers, *dense]
            loading = plan_loading(model, targets, checkpoint, key_map, patterns)
        for table, weight in weights.items():
            if (rows := saved_rows.get(table, loading.views.get(weight))) is not None:
                recipes[table] = _on_top(rows, recipes[table])
        ids |= {t.name: Recipe(loading.views[t]) for t in buffers if t in loading.views}
        if loading.views.keys().isdisjoint(dense):  # `materialize` would find that nothing fits
            attributes = loading.attributes
        else:
            options = {"checkpoint": checkpoint, "key_map": key_map, "allow_missing": patterns}
    _check_tables_written({weight.name: recipes[table] for table, weight in weights.items()})
    return SparseRecipes(recipes, written, saved_id_maps(id_slots, ids), options, attributes)


def _loaded_ids(slot: Slot) -> Recipe | None:
    """Return the values of an id map's buffer, if it was loaded. Sharding builds an empty map."""
    if not (tensor := slot.tensor).is_meta:
        values = View.of(Literal(tensor.cpu().contiguous()), tuple(tensor.shape), tensor.dtype)
        return Recipe(values) if has_ids(slot.module) else None
    recipe = recipe_of([slot])
    return recipe if recipe and recipe.view.traits.is_saved else None


def _check_tables_written(recipes: Mapping[str, Recipe]) -> None:
    gaps = ((name, gap) for name, recipe in recipes.items() for gap in unwritten_parts(recipe.view))
    if lost := {name: f"{name} ({gap.reason})" for name, gap in gaps if gap.reason}:
        raise RecordingError(
            f"Sharding would lose a write to these tables: {listed(lost.values())}. Build the "
            "model and make the write inside shardinit.defer, or put it in the table's init_fn."
        )
    check_written(recipes.items(), "Build the model with shardinit.defer.")


def _weights(model: nn.Module, tables: list[Table]) -> dict[Table, ModelTensor]:
    held: dict[nn.Module, list[Slot]] = {}
    for slot in registered_slots(model):
        if slot.path == "weight":
            held.setdefault(slot.module, []).append(slot)
    return {table: ModelTensor(tuple(held[table.holder])) for table in tables}


def _dense_targets(model: nn.Module, tables: list[Table], rules: Rules | None) -> list[ModelTensor]:
    """Return the dense tensors that `materialize` will look for in the checkpoint."""
    with dense_part(model, tables) as dense:
        targets = [*meta_tensors(dense), *live_tensors(dense)]
        names = {name for target in targets for name in target.names}
        patterns = rules if isinstance(rules, Mapping) else ()
        ruled = set().union(*(match_tensors(p, dense, names, strict=False) for p in patterns))
    return [target for target in targets if ruled.isdisjoint(target.names)]


def _take_rows(
    table: Table,
    may_grow: bool,
    checkpoint: str,
    saved_rows: dict[Table, View],
    holder: Any,
    state: dict[str, Any],
    prefix: str,
    *_: object,
) -> None:
    """Take a table's saved rows into `saved_rows`, where `load_state_dict` would spoil them.

    This is a pre-hook. Torch would refuse the rows of a table that has grown, and would round those
    of a BF16 table twice, since TorchRec builds its weight in FP16.
    """
    name, (rows, columns) = f"{prefix}weight", table.recipe.shape
    if not isinstance(saved := state.get(name), torch.Tensor):
        return
    problem = (
        f"{checkpoint}: {name} is {list(saved.shape)} there and {[rows, columns]} in the model"
    )
    if saved.shape[1:] != (columns,) or len(saved) > rows:
        raise CheckpointError(
            f"{problem}. A table can only gain rows. To initialise it instead, leave its key out "
            f"with key_map={{key: None}}, and pass allow_missing={name!r}."
        )
    if len(saved) < rows and not may_grow:
        raise CheckpointError(
            f"{problem}. To keep the saved rows and initialise the rest, pass "
            f"allow_missing={name!r}."
        )
    if len(saved) == rows and holder.weight.dtype == table.recipe.dtype:
        return
    if not saved.is_floating_point() or saved.dtype.itemsize == 1:
        raise CheckpointError(f"{checkpoint}: {name} is {saved.dtype} there. Dequantise it first.")
    saved_rows[table] = view_of(saved)
    state[name] = holder.weight


def _on_top(rows: View, below: Recipe) -> Recipe:
    """Return `below`, with `rows` as its first rows."""
    base = View.of(Copy(below.view), below.shape, below.dtype)
    region = base.region.narrow(0, 0, rows.region.shape[0])
    return Recipe(View(Write(below.dtype, region, Copy(rows), base.state), base.region))
