"""Recorded code may set another seed on each rank. A global tensor takes its first rank's.

What the ranks need of each other travels with the agreement, so it takes no collective of its own.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup

from shardinit.dtypes import raw_bytes
from shardinit.errors import RecordingError
from shardinit.layout import is_distributed, kind_of
from shardinit.model import Slot
from shardinit.parallel import replica_mesh
from shardinit.ranks import Ranks, identify
from shardinit.recipe import DrawName, Recipe, Reseeder, Seeded, View

MAX_GATHERED_BYTES = 2**28  # of torch's values for seeded buffers, times the number of ranks


class Spread(NamedTuple):
    """The ranks that hold one tensor between them."""

    first_rank: int
    groups: frozenset[ProcessGroup] = frozenset()
    may_be_replica: bool = True  # of a tensor on other ranks, outside `groups`

    @staticmethod
    def over(group: ProcessGroup) -> "Spread":
        return Spread(dist.get_process_group_ranks(group)[0], frozenset([group]))

    @staticmethod
    def of(slot: Slot, units: Mapping[str, nn.Module]) -> "Spread":
        """Return the ranks that hold the tensor in `slot`. `units` are the `fsdp_units`."""
        kind = kind_of(slot.tensor)
        mesh = kind.spread_over(slot.tensor) if kind else replica_mesh(slot, units)
        if isinstance(mesh, ProcessGroup):
            return Spread.over(mesh)
        if mesh is not None and mesh.get_coordinate():
            return Spread(mesh.mesh.flatten().tolist()[0], frozenset(mesh.get_all_groups()))
        # Nothing averages the gradient of a plain parameter, so its module is this rank's own part.
        trained = (p for p in slot.module.parameters(recurse=False) if p.requires_grad)
        return Spread(Ranks.global_rank(), may_be_replica=all(map(is_distributed, trained)))


class _Entry(NamedTuple):
    """How one rank seeded one tensor."""

    summary: int  # equal on ranks that seeded it alike
    first_rank: int
    wider_first_rank: int | None  # of a mesh with more axes, which one of its seeds fills too
    seeded: list[Seeded] | None  # None unless this is a first rank, and they are small enough


@dataclass(frozen=True, eq=False)
class RankSeeds:
    """One rank's seeded tensors. Its `repr` is equal on ranks that seeded alike."""

    summary: int
    rank: int = field(repr=False)
    entries: dict[str, _Entry] = field(repr=False)

    @staticmethod
    def of(tensors: Mapping[str, tuple[Recipe, Spread]]) -> "RankSeeds":
        seeded = {name: recipe.seeded() for name, (recipe, _) in tensors.items()}
        spreads = {name: spread for name, (_, spread) in tensors.items()}
        users: dict[str | None, dict[Spread, None]] = {}
        for name, found in seeded.items():
            for each in found:
                users.setdefault(each.origin, {})[spreads[name]] = None
        rank, entries = Ranks.global_rank(), {}
        budget = MAX_GATHERED_BYTES // (dist.get_world_size() if dist.is_initialized() else 1)
        for name, found in seeded.items():
            own = spreads[name]
            wider = [s for each in found for s in users[each.origin] if s.groups > own.groups]
            widest = max(wider, key=lambda spread: len(spread.groups), default=own)
            widest = widest if own.may_be_replica else own
            size = sum(each.values.nbytes for each in found if not isinstance(each, DrawName))
            is_sent = size <= budget and any(
                s.groups and s.first_rank == rank for s in (own, widest)
            )
            budget -= size * is_sent
            entries[name] = _Entry(
                identify(*map(_summary, found)),
                own.first_rank,
                None if widest is own else widest.first_rank,
                found if is_sent else None,
            )
        summary = identify(sorted((name, entry.summary) for name, entry in entries.items()))
        return RankSeeds(summary, rank, entries)


def from_first_ranks(
    tensors: Mapping[str, tuple[Recipe, Spread]], everyone: Collection[RankSeeds]
) -> dict[str, Recipe]:
    """Return a new recipe for each of `tensors` that takes another rank's seed. No collectives.

    The ranks have agreed on their digests. All find the same fault, if there is one.
    """
    by_rank = {seeds.rank: seeds.entries for seeds in everyone}
    changed = {}
    for rank, entries in by_rank.items():
        for name, entry in entries.items():
            source = _source(name, entry, by_rank)
            if source.summary == entry.summary:
                continue
            if source.seeded is None:
                raise RecordingError(
                    f"{name} has torch's values for a seed that differs between the ranks, and is "
                    "too large to take from the first. Draw it from a torch.Generator that has "
                    "one seed on all ranks."
                )
            if rank == Ranks.global_rank():
                recipe, _ = tensors[name]
                reseeder = Reseeder(dict(zip(recipe.seeded(), source.seeded, strict=True)))
                view = View(reseeder.state(recipe.view.state), recipe.view.region)
                changed[name] = Recipe(view, recipe.on_cpu)
    return changed


def _source(name: str, entry: _Entry, by_rank: Mapping[int, Mapping[str, _Entry]]) -> _Entry:
    """Return the entry whose seeds the tensor takes: its first rank's, or a wider mesh's.

    Two seeds may be equal on one rank by chance, so both first ranks must name the wider mesh.
    """
    first = by_rank[entry.first_rank].get(name, entry)
    if first.wider_first_rank is None:
        return first
    wider = by_rank[first.wider_first_rank].get(name, first)
    return first if wider.wider_first_rank is None else wider


def _summary(seeded: Seeded) -> object:
    if isinstance(seeded, DrawName):
        return seeded.text, seeded.start
    return hashlib.blake2b(raw_bytes(seeded.values)).digest() if seeded.values.numel() else None
