"""Choose each table's source: the checkpoint, else an earlier `load`, else its `init_fn`.

Only headers are read, and the model is not changed.
"""

import functools
import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardinit.checkpoint import KeyMap
from shardinit.deferred import Attributes, recipe_of
from shardinit.errors import CheckpointError
from shardinit.integrations.torchrec.dense import dense_part
from shardinit.integrations.torchrec.id_maps import (
    SavedIdMap,
    id_map_slots,
    loadable,
    saved_id_maps,
)
from shardinit.integrations.torchrec.tables import Table
from shardinit.model import ModelTensor, Slot, match_tensors, registered_slots, ties
from shardinit.recipe import (
    Copy,
    Literal,
    Load,
    Recipe,
    View,
    Write,
    check_written,
    reachable,
    unwritten_parts,
)
from shardinit.recording import view_of
from shardinit.weights import Rules, meta_tensors, plan_loading

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Sources:
    tables: dict[Table, Recipe]
    id_maps: list[SavedIdMap]
    dense_options: dict[str, Any]  # with which `materialize` loads the dense parts
    attributes: Attributes  # extra state, if `materialize` does not set it


def plan_sources(
    model: nn.Module,
    tables: list[Table],
    rules: Rules | None,
    checkpoint: _Path | None,
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
) -> Sources:
    patterns = [allow_missing] if isinstance(allow_missing, str) else list(allow_missing)
    if checkpoint is None and (key_map is not None or patterns):
        raise ValueError("key_map and allow_missing are for loading. Pass checkpoint= too.")
    weights, id_slots = _weights(model, tables), id_map_slots(model)
    recipes = {table: _after_load(table, weight) for table, weight in weights.items()}
    ids = {s.name: r for s in id_slots if (r := recipe_of([s])) and r.view.traits.is_saved}
    options: dict[str, Any] = {}
    attributes: Attributes = []
    if checkpoint is not None:
        dense = _dense_targets(model, tables, rules)
        saved_rows: dict[Table, View] = {}
        with loadable(id_slots), ExitStack() as hooks:
            for table, weight in weights.items():
                may_grow = any(
                    match_tensors(p, model, weight.names, strict=False) for p in patterns
                )
                hook = functools.partial(_take_rows, table, may_grow, checkpoint, saved_rows)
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
    check_written(((w.name, recipes[t]) for t, w in weights.items()), "Use shardinit.defer.")
    return Sources(recipes, saved_id_maps(id_slots, ids), options, attributes)


def _weights(model: nn.Module, tables: list[Table]) -> dict[Table, ModelTensor]:
    held: dict[nn.Module, list[Slot]] = {}
    for slot in registered_slots(model):
        if slot.path == "weight":
            held.setdefault(slot.module, []).append(slot)
    return {table: ModelTensor(tuple(held[table.holder])) for table in tables}


def _dense_targets(model: nn.Module, tables: list[Table], rules: Rules | None) -> list[ModelTensor]:
    """Those that `materialize` will look for in the checkpoint."""
    with dense_part(model, tables) as dense:
        targets = meta_tensors(dense)
        names = {name for target in targets for name in target.names}
        patterns = rules if isinstance(rules, Mapping) else ()
        ruled = set().union(*(match_tensors(p, dense, names, strict=False) for p in patterns))
    return [target for target in targets if ruled.isdisjoint(target.names)]


def _after_load(table: Table, weight: ModelTensor) -> Recipe:
    """The table's writes since it first got saved or given values, on top of its `init_fn`."""
    kept = recipe_of(weight.slots)
    if kept is not None and any(part.reason for part in unwritten_parts(kept.view)):
        return kept  # an edit was lost, and with it perhaps a load: `check_written` says so
    if kept is None:
        return table.recipe
    writes, state = [], kept.view.state
    while state.previous is not None:
        writes.append(state)
        state = state.previous
    own = _inputs(table.recipe.view)  # the constructor may have run `init_fn` too
    while writes and _inputs(View(writes[-1], writes[-1].region)) <= own:
        writes.pop()
    if not writes:
        return table.recipe
    state = Write(kept.dtype, kept.view.region, Copy(table.recipe.view), Write.nothing(kept.dtype))
    for write in reversed(writes):
        state = Write(write.dtype, write.region, write.step, state)
    return Recipe(View(state, kept.view.region)).cast(table.recipe.dtype)


def _inputs(view: View) -> set[object]:
    """The values that come from outside the code. A loader gives a small file as a literal."""
    found: set[object] = set()
    for step in (write.step for write in reachable(view)):
        if isinstance(step, Load):
            found.add((step.saved.key, step.saved.stamp))
        elif isinstance(step, Literal) and step.values.numel() > 1:
            found.add(step.values.shape)
    return found


def _take_rows(
    table: Table,
    may_grow: bool,
    checkpoint: _Path,
    saved_rows: dict[Table, View],
    holder: Any,
    state: dict[str, Any],
    prefix: str,
    *_: object,
) -> None:
    """A hook of `load_state_dict`, which takes the saved rows where `holder.weight` would not.

    It refuses those of a table that has grown. And TorchRec makes it FP16 for a BF16 table, which
    would round them twice.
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
    """`below`, with `rows` as its first rows."""
    base = View.of(Copy(below.view), below.shape, below.dtype)
    region = base.region.narrow(0, 0, rows.region.shape[0])
    return Recipe(View(Write(below.dtype, region, Copy(rows), base.state), base.region))
