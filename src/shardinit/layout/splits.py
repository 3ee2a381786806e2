"""The arithmetic of sharding one dim, on runs of indices, at a cost that ignores their size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Split:
    """One mesh axis's cut of a dim.

    The dim is chunked into `stripes`, each stripe is chunked into `parts`, and this rank keeps
    chunk `index` of every stripe. A plain `Shard` has one stripe.
    """

    parts: int
    index: int
    stripes: int = 1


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
    """The global indices that the splits leave on this rank, in local order. No run is empty."""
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
    """The runs at ascending ranges of local positions, with neighbours joined."""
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
