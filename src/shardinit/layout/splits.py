"""The arithmetic of sharding one dim, on runs of indices, at a cost that ignores their size."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from torch.distributed.tensor import DTensor, Replicate

from shardinit._torch import counted_shards, dim_and_stripes, shard_order


@dataclass(frozen=True)
class Split:
    """One mesh axis's cut of a dim.

    The dim is chunked into `stripes`, each stripe is chunked into `parts`, and this rank keeps
    chunk `index` of every stripe. A plain `Shard` has one stripe.
    """

    parts: int
    index: int
    stripes: int = 1


def splits_by_dim(tensor: DTensor, coordinate: Sequence[int]) -> dict[int, list[Split]]:
    """Return the splits of each sharded dim, in the order in which they apply."""
    by_dim: dict[int, dict[int, Split]] = {}
    for axis, placement in enumerate(tensor.placements):
        if (cut := dim_and_stripes(placement)) is not None:
            split = Split(tensor.device_mesh.size(axis), coordinate[axis], stripes=cut[1])
            by_dim.setdefault(cut[0] % tensor.ndim, {})[axis] = split
        elif not isinstance(placement, Replicate):
            raise ValueError(
                f"The tensor is placed as {placement!r} on mesh axis {axis}, so no rank holds its "
                "values. Redistribute it to Shard or Replicate first."
            )
    if (order := shard_order(tensor)) is not None:
        return {dim: [axes[axis] for axis in order.get(dim, axes)] for dim, axes in by_dim.items()}
    for dim, axes in by_dim.items():
        _check_stripes_counted(list(axes.values()), counted_shards(tensor, dim))
    return {dim: in_order_applied(list(axes.values())) for dim, axes in by_dim.items()}


def _check_stripes_counted(splits: Sequence[Split], counted: int) -> None:
    """Raise where `fully_shard` has mislabelled a cut of a strided shard, as on torch 2.11."""
    cuts = [split for split in splits if split.parts > 1]
    if any(cut.stripes > 1 for cut in cuts[1:]) and counted < math.prod(c.parts for c in cuts):
        raise ValueError(
            "The tensor's strided shards are sharded again on the same dim, and this torch's "
            "placements do not say in which order. Use torch 2.13 or later, or have fully_shard "
            "cut another dim, with shard_placement_fn."
        )


def in_order_applied(splits: Sequence[Split]) -> list[Split]:
    """Reorder a dim's splits, given by mesh axis, into the order in which `fully_shard` made them.

    FSDP2 cuts what later axes have already cut, and notes that as one stripe for each of their
    shards. Reading those as real stripes gives other rows when sizes are uneven.
    """
    ordered: list[Split] = []
    for split in reversed(splits):
        shards, position = 1, 0
        while shards < split.stripes and position < len(ordered):
            shards *= ordered[position].parts
            position += 1
        if shards == split.stripes:
            ordered.insert(position, replace(split, stripes=1))
        else:
            ordered.insert(0, split)
    return ordered


def runs_held(size: int, splits: Iterable[Split]) -> list[range]:
    """Return this rank's global indices in local order, as runs that are not empty."""
    runs = [range(size)] if size else []
    for split in splits:
        local = range(sum(map(len, runs)))
        stripes = (_chunk(local, split.stripes, stripe) for stripe in range(split.stripes))
        runs = _select(runs, (_chunk(stripe, split.parts, split.index) for stripe in stripes))
    return runs


def _chunk(indices: range, parts: int, index: int) -> range:
    """As `torch.chunk`, with empty chunks at the end where it would return too few."""
    length = -(-len(indices) // parts)
    return indices[index * length : (index + 1) * length]


def _select(runs: Sequence[range], wanted: Iterable[range]) -> list[range]:
    """Return the runs at ascending ranges of local positions, with neighbours joined."""
    selected: list[range] = []
    current, passed = 0, 0
    for positions in wanted:
        while positions:
            found = runs[current][positions.start - passed : positions.stop - passed]
            if not found:
                passed += len(runs[current])
                current += 1
                continue
            positions = positions[len(found) :]
            if selected and selected[-1].stop == found.start:
                found = range(selected.pop().start, found.stop)
            selected.append(found)
    return selected
