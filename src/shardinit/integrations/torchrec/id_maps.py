"""Load the id maps of ZCH tables. Without its map, a table's saved rows belong to no id."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchrec.modules.mc_modules import ManagedCollisionModule

from shardinit.errors import CheckpointError
from shardinit.integrations.torchrec.internals import BOUNDARIES
from shardinit.integrations.torchrec.tables import planned_sharding
from shardinit.integrations.torchrec.torchrec_internals import all_modules
from shardinit.layout import Piece, layout_of
from shardinit.model import Slot, registered_slots, state_dict_tensors
from shardinit.recipe import Recipe, evaluate


@dataclass(frozen=True)
class SavedIdMap:
    path: str  # of its module, which has the table's name
    buffers: dict[str, Recipe]  # by their names in the model
    boundaries: tuple[int, ...]  # of the shards that it was saved from; none if it was whole


def id_map_slots(model: nn.Module) -> list[Slot]:
    return [
        slot
        for slot in registered_slots(model)
        if isinstance(slot.module, ManagedCollisionModule) and slot.is_persistent
    ]


@contextmanager
def loadable(slots: Sequence[Slot]) -> Iterator[None]:
    """Put the id maps on meta for the block, and keep a load from sorting them.

    Sharding builds them anew, so values that they have count for nothing. And each shard must be
    sorted apart: a sort of the whole would move ids to ranks that never see them.
    """
    with ExitStack() as undo:
        for slot in slots:
            if not slot.tensor.is_meta:
                undo.callback(slot.put, slot.tensor)
                slot.put(torch.empty_like(slot.tensor, device="meta"))
        for module in {slot.module for slot in slots}:
            undo.callback(vars(module).pop, "validate_state")
            vars(module)["validate_state"] = lambda: None
        yield


def saved_id_maps(slots: Sequence[Slot], recipes: dict[str, Recipe]) -> list[SavedIdMap]:
    """Group the buffers that have saved values, which `recipes` has by name, by their modules."""
    by_module: dict[str, dict[str, Recipe]] = {}
    for slot in slots:
        if slot.name in recipes:
            by_module.setdefault(slot.module_name, {})[slot.name] = recipes[slot.name]
    maps = []
    for path, buffers in by_module.items():
        recipe = buffers.pop(f"{path}.{BOUNDARIES.name}", None)
        boundaries = evaluate(recipe.view).tolist() if recipe else []
        maps.append(SavedIdMap(path, buffers, tuple(row for row in boundaries if row >= 0)))
    return maps


def check_boundaries(plan: Any, id_maps: Sequence[SavedIdMap]) -> None:
    """Raise if `plan` splits a saved shard, since an id is looked up on one rank only."""
    for saved in id_maps:
        name = saved.path.rpartition(".")[2]
        sharding = planned_sharding(plan, saved.path)
        spec = None if sharding is None else sharding.sharding_spec
        starts = [shard.shard_offsets[0] for shard in spec.shards] if spec else []
        if not set(starts) <= {0, *saved.boundaries}:
            raise CheckpointError(
                f"The ZCH table {name!r} is planned in {len(starts)} shards, which cannot be made "
                f"by merging the {max(1, len(saved.boundaries) - 1)} of its saved id map. Pass "
                "checkpoint= to distribute, not to load, on a number of ranks that divides the "
                f"saved one. To start with no ids, pass key_map={{{saved.path!r}: None}} and "
                f"allow_missing={saved.path!r}."
            )


def id_map_pieces(
    sharded: nn.Module, id_maps: Sequence[SavedIdMap]
) -> dict[str, tuple[Piece, ...]]:
    """Return this rank's pieces of each buffer that is to be loaded, by name."""
    state = state_dict_tensors(sharded) if id_maps else {}
    pieces = {}
    for saved in id_maps:
        for name, recipe in saved.buffers.items():
            layout = layout_of(state[name]) if name in state else None
            if layout is None or layout.global_shape != recipe.shape:
                raise CheckpointError(
                    f"After sharding, the model has no {name} of shape {list(recipe.shape)}. Leave "
                    "checkpoint= out, and call the sharded model's load_state_dict."
                )
            pieces[name] = layout.pieces
    return pieces


def sort_id_maps(sharded: nn.Module, id_maps: Sequence[SavedIdMap]) -> None:
    """Sort each rank's loaded ids, which may come from several saved shards."""
    modules: dict[str, Any] = dict(all_modules(sharded))
    for saved in id_maps:
        modules[saved.path].validate_state()
