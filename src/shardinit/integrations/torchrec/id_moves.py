"""Move the ids of a restored ZCH table to the ranks that now look them up, each with its row.

TorchRec chooses an id's rank from its value and the number of ranks, and that rank can only give it
one of its own rows. So on another number of ranks, a map that is cut anew by position loses ids.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import bucketize_kjt_before_all2all

from shardinit.errors import CheckpointError
from shardinit.integrations.torchrec import internals
from shardinit.integrations.torchrec.fused_state import FusedTable, fused_tables
from shardinit.integrations.torchrec.torchrec_internals import FREE_ID, sorted_id_maps
from shardinit.layout import layout_of, local_tensors
from shardinit.ranks import Ranks
from shardinit.sources import LazyTensor

SURPLUS_IDS = "_surplus_ids"
_COLUMNS_AT_ONCE = 16  # so that rows in flight take a fraction of a shard's memory


@dataclass(frozen=True)
class _IdMap:
    """This rank's shard of an id map. The last row of each shard is for unknown ids."""

    path: str
    module: Any
    table: FusedTable
    boundaries: list[int]  # each rank's first row, and the number of rows

    @property
    def ranks(self) -> Ranks:
        return layout_of(self.table.table.weight).ranks

    @property
    def rows(self) -> range:
        number = self.ranks.groups[0].rank()
        return range(*self.boundaries[number : number + 2])


def plan_moves(
    stages: Sequence[nn.Module], saved: Mapping[str, LazyTensor], ranks: Ranks, *, may_drop: bool
) -> Callable[[], object]:
    """Check that each rank has rows for its `saved` ids, and return the moves. Both are collective.

    The moves come after the maps, the tables and their optimisers are filled by position.
    """
    with ranks.fail_together():
        maps = _with_other_boundaries(stages, saved)
        counts = [_ids_per_rank(each, saved) for each in maps]
    totals = [each.ranks.sum(count) for each, count in zip(maps, counts, strict=True)]
    with ranks.fail_together():
        for each, total in zip(maps, totals, strict=True):
            room = torch.tensor(each.boundaries, device="cpu").diff() - 1
            if (surplus := int((total - room).clamp(min=0).sum())) and not may_drop:
                was = len(_saved_boundaries(each.path, saved)) - 1
                raise CheckpointError(
                    f"On {len(room)} ranks, {surplus} of the {int(total.sum())} ids in {each.path} "
                    f"have no row on the rank that would look them up. Resume on {was} ranks, or "
                    f"go on without the least used ids: resume(skip=[{SURPLUS_IDS!r}])."
                )

    def move() -> None:
        for each in maps:
            _move_ids(each)

    return move


def _saved_boundaries(path: str, saved: Mapping[str, LazyTensor]) -> list[int]:
    return [row for row in saved[f"{path}.{internals.BOUNDARIES.name}"].read().tolist() if row >= 0]


def _with_other_boundaries(
    stages: Sequence[nn.Module], saved: Mapping[str, LazyTensor]
) -> list[_IdMap]:
    tables = {
        (each.table.path.rpartition(".")[0], each.table.name): each
        for each in fused_tables(stages).values()
    }
    maps = []
    for path, module in sorted_id_maps(stages).items():
        now = [row for row in internals.BOUNDARIES.read(module).tolist() if row >= 0]
        is_saved = f"{path}.{internals.BOUNDARIES.name}" in saved  # not so under adapters
        if not is_saved or (was := _saved_boundaries(path, saved)) == now:
            continue
        *parent, _, _, name = path.split(".")
        if (table := tables.get((".".join(parent), name))) is None:
            raise CheckpointError(
                f"{path} has no fused table beside it whose rows could follow its ids to other "
                f"ranks. Resume on {len(was) - 1} ranks."
            )
        maps.append(_IdMap(path, module, table, now))
    return maps


def _ids_per_rank(id_map: _IdMap, saved: Mapping[str, LazyTensor]) -> Tensor:
    """Return how many of the saved ids at this rank's positions each rank will look up."""
    ids = torch.empty(len(id_map.rows), dtype=torch.int64, device="cpu")
    saved[f"{id_map.path}.{internals.SORTED_IDS.name}"].read_(ids, (id_map.rows.start,))
    return _owners(ids[ids != FREE_ID], id_map).bincount(minlength=len(id_map.boundaries) - 1)


def _owners(ids: Tensor, id_map: _IdMap) -> Tensor:
    """Return the rank to which TorchRec sends each id."""
    if not len(ids):
        return ids
    size = len(id_map.boundaries) - 1
    by_rank, places = bucketize_kjt_before_all2all(
        KeyedJaggedTensor(["ids"], ids, lengths=ids.new_tensor([len(ids)])),
        size,
        block_sizes=ids.new_tensor([-(-id_map.module.input_size() // size)]),
        total_num_blocks=ids.new_tensor([[size]]),
        output_permute=True,
        keep_original_indices=True,
    )
    owners: Tensor = torch.repeat_interleave(by_rank.lengths())[places]
    return owners


def _move_ids(id_map: _IdMap) -> None:
    module, group, own = id_map.module, id_map.ranks.groups[0], id_map.rows
    metadata = list(internals.ID_METADATA.read(module).values())  # counts, then times of last use
    ids, rows = internals.SORTED_IDS.read(module), internals.ROWS_OF_IDS.read(module)
    records = torch.stack([ids, rows, *metadata], dim=1)[ids != FREE_ID]
    records = _Route(_owners(records[:, 0].contiguous(), id_map), group).send(records)
    for column in reversed(range(2, records.shape[1])):
        records = records[records[:, column].argsort(descending=True, stable=True)]
    records = records[: len(own) - 1]
    records = records[records[:, 0].argsort()]

    old_rows, every_row = records[:, 1], torch.arange(own.start, own.stop, device=ids.device)
    moves = (old_rows < own.start) | (old_rows >= own.stop - 1)
    free = every_row[~torch.isin(every_row, old_rows[~moves])]
    sources = old_rows[moves]
    targets, free = free[: len(sources)], free[len(sources) :]
    _copy_rows(id_map, sources, targets)
    records[moves, 1] = targets

    unused = records.new_zeros(len(free), records.shape[1])
    unused[:, 0], unused[:, 1] = FREE_ID, free
    for buffer, values in zip([ids, rows, *metadata], torch.cat([records, unused]).T, strict=True):
        buffer.copy_(values)


def _copy_rows(id_map: _IdMap, sources: Tensor, targets: Tensor) -> None:
    """Copy rows of the table and its optimiser's state, from any rank to this one. Collective."""
    holders = torch.bucketize(sources, sources.new_tensor(id_map.boundaries[1:]), right=True)
    route, first = _Route(holders, id_map.ranks.groups[0]), id_map.rows.start
    asked = route.send(sources) - first
    for tensor in (id_map.table.table.weight, *id_map.table.state.values()):
        (shard,) = local_tensors(tensor)
        for columns in shard.view(len(shard), -1).split(_COLUMNS_AT_ONCE, dim=1):
            answers = route.answer(columns[asked.to(shard.device)].to(sources.device))
            columns[(targets - first).to(shard.device)] = answers.to(shard.device)


class _Route:
    """Sends each row of a tensor to the rank that `destinations` has for it. Collective."""

    def __init__(self, destinations: Tensor, group: dist.ProcessGroup) -> None:
        self._all_to_all = functools.partial(dist.all_to_all_single, group=group)
        self._order = destinations.argsort(stable=True)
        sent = destinations.bincount(minlength=group.size())
        self._all_to_all(received := torch.empty_like(sent), sent)
        self._sent, self._received = sent.tolist(), received.tolist()

    def send(self, values: Tensor) -> Tensor:
        out = values.new_empty(sum(self._received), *values.shape[1:])
        self._all_to_all(out, values[self._order], self._received, self._sent)
        return out

    def answer(self, values: Tensor) -> Tensor:
        """Return a row for each that this rank sent, given one for each that it received."""
        out = values.new_empty(len(self._order), *values.shape[1:])
        self._all_to_all(out, values.contiguous(), self._sent, self._received)
        return out[self._order.argsort()]
