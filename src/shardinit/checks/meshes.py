"""Combine many tensors' numbers between ranks, in collectives that do not grow with the model."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from shardinit.layout import Layout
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
