"""Choose who gives each window of the plain shards, which do not say who their replicas are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from shardinit.exchange.replicas import Copy
from shardinit.layout import Chunk, Layout, Piece, first_holders
from shardinit.ranks import Ranks


class HeldShard(NamedTuple):
    layout: Layout
    is_compared: bool  # whether its replicas must be equal


class Shares(NamedTuple):
    """The windows that this rank gives. Replicas are compared window by window, under labels."""

    pieces: dict[str, tuple[Piece, ...]]  # with an entry for each name of any rank
    copies: list[Copy]
    replicated: dict[str, int]  # the size of each window that has several copies
    names: dict[str, str]  # the tensor of each of those


def share_out(shards: Mapping[str, Sequence[HeldShard]], ranks: Ranks) -> Shares:
    """Have the lowest rank give each window, from the first of its shards that has it. Collective.

    Raises:
        ValueError: On every rank, unless the windows of each name make up its tensor.
    """
    own = ranks.global_rank()
    held: dict[str, dict[Chunk, Piece]] = {name: {} for name in shards}
    copies = []
    for name, alike in shards.items():
        for number, (layout, is_compared) in enumerate(alike):
            for piece in layout.pieces:
                held[name].setdefault(piece.chunk, piece)
                if is_compared:
                    copies.append(Copy(_label(name, piece.chunk), (own, number), [piece]))
    layouts = {n: replace(shards[n][0].layout, pieces=(*held[n].values(),)) for n in shards}
    holders = first_holders(layouts, ranks)
    pieces: dict[str, tuple[Piece, ...]] = dict.fromkeys([*shards, *(n for n, _ in holders)], ())
    for (name, window), rank in holders.items():
        if rank == own:
            pieces[name] += (held[name][window],)
    windows = {_label(name, window): (name, window) for name, window in holders}
    counts = dict.fromkeys(windows, 0)
    for copy in copies:
        counts[copy.name] += 1
    totals = ranks.sum(torch.tensor([*counts.values()], dtype=torch.int64, device="cpu")).tolist()
    shared = {label: windows[label] for label, n in zip(windows, totals, strict=True) if n > 1}
    return Shares(
        pieces,
        [copy for copy in copies if copy.name in shared],
        {label: torch.Size(window.shape).numel() for label, (_, window) in shared.items()},
        {label: name for label, (name, _) in shared.items()},
    )


def _label(name: str, window: Chunk) -> str:
    return f"{name}[{', '.join(f'{each.start}:{each.stop}' for each in window.slices)}]"
