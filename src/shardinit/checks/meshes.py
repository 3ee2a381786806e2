"""Combine many tensors' numbers between ranks, in collectives that do not grow with the model."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from shardinit.layout import Layout, first_holders
from shardinit.ranks import Ranks

Numbers = NDArray[np.int64]


def sum_over_meshes(
    layouts: Mapping[str, Layout], numbers: Mapping[str, Numbers], everyone: Ranks
) -> dict[str, Numbers]:
    """Add up each tensor's numbers, all of one length, over the ranks that hold that tensor."""
    meshes: dict[Ranks, list[str]] = {}
    for name in sorted(numbers):
        meshes.setdefault(layouts[name].ranks, []).append(name)
    totals: dict[str, Numbers] = {}
    unmatched: list[str] = []
    for ranks, names in meshes.items():
        if ranks.all_equal([(name, layouts[name].global_shape) for name in names]):
            stacked = torch.from_numpy(np.stack([numbers[name] for name in names]))
            totals.update(zip(names, ranks.sum(stacked).numpy(), strict=True))
        else:
            unmatched += names
    # Only now: a rank that left early would miss the collectives of its other meshes.
    with everyone.fail_together():
        if unmatched:
            raise ValueError(
                f"The ranks that share {unmatched[0]!r} do not hold tensors of the same names and "
                "global shapes on their mesh. Pass the same model on each of them."
            )
    return totals


def sum_over_windows(
    layouts: Mapping[str, Layout], numbers_of: Callable[[Layout], Numbers], everyone: Ranks
) -> dict[str, Numbers]:
    """Add up the numbers of each plain shard's windows, each from the lowest rank that holds it."""
    holders, own = first_holders(layouts, everyone), everyone.global_rank()
    totals, mine = {}, {}
    with everyone.fail_together():
        for name, layout in layouts.items():
            given = tuple(piece for piece in layout.pieces if holders[name, piece.chunk] == own)
            numbers = numbers_of(replace(layout, pieces=given))
            totals[name] = np.zeros_like(numbers)
            if (places := np.flatnonzero(numbers)).size:
                mine[name] = places, numbers[places]
    for _, theirs in everyone.gather(mine):
        for name in theirs.keys() & totals.keys():
            places, numbers = theirs[name]
            totals[name][places] += numbers
    return totals
