"""Check that the copies of each parameter are replicas, without moving their values.

A *sketch* is a few hundred sums, to which every element adds itself with a sign. Both the sum and
the sign follow from its global index, so the sketches of a copy's pieces add up in any layout. The
distance between two sketches is that between the tensors, to within about 5%.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.exchange.all_to_all import AllToAll, StoppedError, TensorSlice, copy_values_
from shardinit.layout import Chunk, Piece, chunks
from shardinit.messages import listed
from shardinit.ranks import Ranks, identify

_MAX_DRIFT = 0.01  # copies that are trained apart, on equal gradients, still differ by rounding
_SUMS = 512
_CHUNK_NUMEL = 2**18
_LENGTH = _SUMS + 3  # a sketch ends with its sum of squares, its count of elements, and its rank


class Copy(NamedTuple):
    """This rank's pieces of one copy of a parameter. Its other ranks give the same `identity`."""

    name: str
    identity: Hashable
    pieces: Sequence[Piece]


def check_replicas(copies: Sequence[Copy], numels: Mapping[str, int], ranks: Ranks) -> None:
    """Raise on all ranks if two copies of a parameter differ by more than 1% of its norm.

    `numels` has the parameters to compare, and is the same on every rank. Each is judged by one
    rank, so the sketches that a rank receives do not grow with the number of ranks.
    """
    if not numels:
        return
    members = [rank for rank, _ in ranks.gather(None)]
    names = list(numels)
    numbers = {name: number for number, name in enumerate(names)}
    sketches: dict[int, dict[tuple[int, ...], Tensor]] = {}

    def outgoing() -> Iterator[tuple[int, TensorSlice]]:
        for name, identity, pieces in copies:
            if (number := numbers.get(name)) is not None and pieces:
                label = Chunk((identify(identity),), (_LENGTH,))
                yield members[number % len(members)], TensorSlice(number, label, _sketch(pieces))

    def receive(item: TensorSlice) -> None:
        values = item.values.to("cpu", copy=True)
        total = sketches.setdefault(item.number, {}).setdefault(item.place.offsets, values)
        if total is not values:
            total[:-1] += values[:-1]
            total[-1] = min(total[-1].item(), values[-1].item())

    try:  # a fake group has no other member that answers
        error = AllToAll(ranks if len(members) > 1 else Ranks()).exchange(outgoing(), receive)
    except StoppedError as stopped:
        error = stopped.__cause__
    with ranks.fail_together():
        if error is not None:
            raise error
        found = {n: _disagreeing(each, numels[names[n]]) for n, each in sketches.items()}
    everyone = ranks.gather([(number, pair) for number, pair in found.items() if pair])
    if disputed := sorted(item for _, theirs in everyone for item in theirs):
        raise different_tensors(
            [f"{names[number]} (other values on ranks {a} and {b})" for number, (a, b) in disputed]
        )


def different_tensors(disputed: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"The ranks hold different tensors under one name: {listed(disputed)}.\n"
        "Give each pipeline stage its names from the whole model, make shards DTensors, and "
        "average the gradients of replicas. To save a model of each rank's own, pass a "
        "process_group of that rank alone."
    )


def _disagreeing(sketches: Mapping[tuple[int, ...], Tensor], numel: int) -> tuple[int, int] | None:
    """Return the lowest ranks of the first copy, and of one that differs from it."""
    whole = sorted((s for s in sketches.values() if s[-2] == numel), key=lambda s: s[-1].item())
    for other in whole[1:]:
        norm = math.sqrt(max(whole[0][_SUMS].item(), other[_SUMS].item()))
        if torch.dist(whole[0][:_SUMS], other[:_SUMS]) > _MAX_DRIFT * norm:
            return int(whole[0][-1]), int(other[-1])
    return None


def _sketch(pieces: Sequence[Piece]) -> Tensor:
    """Return the sketch of `pieces`, in float64 on the CPU."""
    device = pieces[0].tensor.device
    sums = torch.zeros(_SUMS + 1, dtype=torch.float32, device=device)
    for piece in pieces:
        for chunk in chunks(piece.tensor.shape, _CHUNK_NUMEL):
            values = torch.empty(chunk.shape, dtype=torch.float32, device=device)
            copy_values_(values, piece.tensor[chunk.slices])
            window = chunk.shifted(piece.window.offsets)
            _add_(sums, values.nan_to_num_(0, 0, 0), window, piece.window.global_shape)
    numel = sum(piece.tensor.numel() for piece in pieces)
    rest = torch.tensor([numel, Ranks.global_rank()], dtype=torch.float64, device="cpu")
    return torch.cat([sums.cpu().double(), rest])


def _add_(sums: Tensor, values: Tensor, window: Chunk, global_shape: Sequence[int]) -> None:
    """Add `values`, which are overwritten. Long rows are folded first, since scattering is slow."""
    *leading, last = (
        torch.arange(start, start + size, device=values.device)
        for start, size in zip(window.offsets or (0,), window.shape or (1,), strict=True)
    )
    rows = last.new_zeros(1)
    for indices, size in zip(leading, global_shape, strict=False):
        rows = (rows[:, None] * size + indices).flatten()
    sums[-1] += torch.linalg.vector_norm(values).square()
    values = values.view(len(rows), len(last)).mul_(_signs(_hashed(2 * last)))
    if len(last) > _SUMS:
        if excess := -len(last) % _SUMS:
            values = torch.nn.functional.pad(values, (0, excess))
        values, last = values.view(len(rows), -1, _SUMS).sum(1), last[:_SUMS]
    hashes = _hashed(2 * rows + 1)[:, None]
    places = (hashes + last).bitwise_and_(_SUMS - 1)
    sums.scatter_add_(0, places.flatten(), values.mul_(_signs(hashes)).flatten())


def _hashed(indices: Tensor) -> Tensor:
    """Return 32 well-mixed bits for each index. No product overflows an int64."""
    for _ in range(3):
        indices = ((indices >> 16 ^ indices) & 0xFFFFFFFF) * 0x45D9F3B + 1 & 0xFFFFFFFF
    return indices >> 16 ^ indices


def _signs(hashes: Tensor) -> Tensor:
    return (hashes >> 30 & 2).float() - 1
