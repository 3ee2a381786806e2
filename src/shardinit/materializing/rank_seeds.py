"""Recorded code may set another seed on each rank. A global tensor takes its first rank's.

The agreement shows whether the ranks seeded alike. If not, seeds travel within their meshes.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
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

MAX_GATHERED_BYTES = 2**27  # of torch's values for seeded buffers, from one first rank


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


_Entries = dict[tuple[int, str], _Entry]  # by rank and name


@dataclass(frozen=True, eq=False)
class RankSeeds:
    """One rank's seeded tensors."""

    summary: int  # equal on ranks that seeded alike
    entries: dict[str, _Entry]

    @staticmethod
    def of(tensors: Mapping[str, tuple[Recipe, Spread]]) -> "RankSeeds":
        seeded = {name: recipe.seeded() for name, (recipe, _) in tensors.items()}
        spreads = {name: spread for name, (_, spread) in tensors.items()}
        users: dict[str | None, dict[Spread, None]] = {}
        for name, found in seeded.items():
            for each in found:
                users.setdefault(each.origin, {})[spreads[name]] = None
        rank, entries = Ranks.global_rank(), {}
        budget = MAX_GATHERED_BYTES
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
        return RankSeeds(summary, entries)


def from_first_ranks(
    tensors: Mapping[str, tuple[Recipe, Spread]], seeds: RankSeeds, ranks: Ranks
) -> dict[str, Recipe]:
    """Return a new recipe for each of `tensors` that takes another rank's seed. Collective.

    The ranks have agreed on their digests.
    """
    known = _entries_of_first_ranks({spread for _, spread in tensors.values()}, seeds, ranks)
    changed = {}
    with ranks.fail_together():
        for name, entry in seeds.entries.items():
            source = _source(name, entry, known)
            if source.summary == entry.summary:
                continue
            if source.seeded is None:
                raise RecordingError(
                    f"{name} has torch's values for a seed that differs between the ranks, and is "
                    "too large to take from the first. Draw it from a torch.Generator that has "
                    "one seed on all ranks."
                )
            recipe, _ = tensors[name]
            reseeder = Reseeder(dict(zip(recipe.seeded(), source.seeded, strict=True)))
            view = View(reseeder.state(recipe.view.state), recipe.view.region)
            changed[name] = Recipe(view, recipe.on_cpu)
    return changed


def _entries_of_first_ranks(spreads: set[Spread], seeds: RankSeeds, ranks: Ranks) -> _Entries:
    """Pass each first rank's entries along the axes of its mesh. Return those, and this rank's."""
    known = {(ranks.global_rank(), name): entry for name, entry in seeds.entries.items()}
    for group in ranks.shared_groups():
        # A mesh whose axes are not among `ranks` is reached through all the groups that are.
        firsts = {
            spread.first_rank
            for spread in spreads
            if group in spread.groups or not spread.groups.issubset(ranks.groups)
        }
        passed = {key: entry for key, entry in known.items() if key[0] in firsts}
        merged = Ranks((group,), ranks.device).merge(passed)
        known = {key: entry for key, (_, entry) in merged.items()} | known
    return known


def _source(name: str, entry: _Entry, known: _Entries) -> _Entry:
    """Return the entry whose seeds the tensor takes: its first rank's, or a wider mesh's.

    Two seeds may be equal on one rank by chance, so both first ranks must name the wider mesh.
    """
    first = known.get((entry.first_rank, name), entry)
    if first.wider_first_rank is None:
        return first
    wider = known.get((first.wider_first_rank, name), first)
    return first if wider.wider_first_rank is None else wider


def _summary(seeded: Seeded) -> object:
    if isinstance(seeded, DrawName):
        return seeded.text, seeded.start
    return hashlib.blake2b(raw_bytes(seeded.values)).digest() if seeded.values.numel() else None
