"""Replicas read once: each reads a share of the saved values, and passes it on to the others.

The ranks of a group are replicas of a piece if all of them are about to fill the same window of the
same tensor from the same files. That covers HSDP, replicated experts and DDP with no look at their
placements, and never holds for pipeline stages or a rank's own part. A piece that is replicated on
several axes is divided on one after the other, and passed on in the opposite order.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from shardinit._torch import uninterrupted
from shardinit.exchange import Sent, broadcast_, buffer_for
from shardinit.layout import Piece
from shardinit.materializing.live import addresses
from shardinit.ranks import Ranks, backends_of, identify, rank_device
from shardinit.recipe import ReplayJob, direct_source, saved_in
from shardinit.sources import LazyTensor
from shardinit.storage import InFiles
from shardinit.stream import Window


class _Part(NamedTuple):
    """A piece of a job, or some rows of one."""

    job: int  # its place in the list
    identity: int  # equal on ranks that would fill it with the same bits
    piece: Piece
    can_be_cut: bool  # a step of a recipe may read as much for some rows as for all


class _Division(NamedTuple):
    group: ProcessGroup
    shares: list[list[Sent]]  # of each rank in the group
    buffer: Tensor


class Replicas:
    """One rank's jobs, and which of their pieces it gets from other ranks.

    Make it, `divide` the jobs, fill those that come back, and `pass_on`. Each of those steps needs
    all ranks to have got through the one before.
    """

    def __init__(self, jobs: Sequence[ReplayJob], *, files_are_compared: bool) -> None:
        self._jobs = jobs
        self._parts: list[_Part] = []
        self._divisions: list[_Division] = []
        overlapping = _overlapping(jobs)
        for number, job in enumerate(jobs):
            values = None if number in overlapping else _values_of(job, files_are_compared)
            can_be_cut = values is not None and direct_source(job.recipe.view) is not None
            for piece in job.pieces if values is not None else ():
                self._parts.append(_part(number, values, piece, can_be_cut))

    def divide(self, ranks: Ranks) -> list[ReplayJob]:
        """Return the jobs with only what this rank must fill. Three collectives on each group."""
        parts, divided = self._parts, []
        # The largest first: the shares of a smaller group would hide the replicas in a larger one.
        groups = sorted(ranks.shared_groups(), key=lambda group: -group.size())
        with uninterrupted():
            for group in groups:
                common, parts = _held_by_all(parts, Ranks((group,), ranks.device))
                if common:
                    shares = _shares(common, group.size())
                    parts += shares[group.rank()]
                    divided.append((group, shares, common[0].piece.tensor.device))
        for group, shares, device in divided:
            sent = [[_sent(part.piece.tensor) for part in share] for share in shares]
            buffer = buffer_for([*itertools.chain(*sent)], _staging_device(group, device, ranks))
            self._divisions.append(_Division(group, sent, buffer))
        if not divided:
            return list(self._jobs)
        pieces: dict[int, list[Piece]] = {part.job: [] for part in self._parts}
        for part in parts:
            pieces[part.job].append(part.piece)
        own = (job._replace(pieces=pieces.get(n, job.pieces)) for n, job in enumerate(self._jobs))
        return [job for job in own if job.pieces]

    def pass_on(self) -> None:
        """Send this rank's share and receive the others. It raises only after the last of them."""
        with uninterrupted():
            errors = [
                broadcast_(share, group, sender, buffer)
                for group, shares, buffer in reversed(self._divisions)
                for sender, share in enumerate(shares)
            ]
        self._divisions.clear()
        for error in errors:
            if error is not None:
                raise error


def _values_of(job: ReplayJob, files_are_compared: bool) -> int | None:
    """Return a number for the job's global values, or None if each rank must make its own.

    Draws are not sent. Seeds that the code set, and tensors in memory, may differ between ranks.
    """
    saved = saved_in(job.recipe.view)
    if not saved or not all(tensor.stamp for tensor in saved) or job.recipe.seeded():
        return None
    files = [_file_of(tensor) for tensor in saved if not (files_are_compared and tensor.verify)]
    return identify(job.name, job.recipe.digest(), files)


def _file_of(tensor: LazyTensor) -> tuple[bytes, str | None]:
    """Return a stamp and a path. Files that ranks wrote at one moment may have the same stamp."""
    location = tensor.location
    return tensor.stamp, location.position[0] if isinstance(location, InFiles) else None


def _part(job: int, values: object, piece: Piece, can_be_cut: bool) -> _Part:
    tensor = piece.tensor
    place = tuple(piece.window.offsets), tuple(tensor.shape)
    return _Part(job, identify(values, place, tensor.dtype, tensor.device.type), piece, can_be_cut)


def _overlapping(jobs: Sequence[ReplayJob]) -> set[int]:
    """Return the jobs that may write to another's memory, so that their order counts."""
    spans = sorted(
        (str(piece.tensor.device), *addresses(piece.tensor), number)
        for number, job in enumerate(jobs)
        for piece in job.pieces
    )
    found: set[int] = set()
    run: set[int] = set()  # the jobs of spans that are linked by overlaps
    reach = ("", 0)
    for device, start, stop, number in spans:
        if (device, start) >= reach:
            run = set()
        if run - {number}:
            found |= run | {number}
        run, reach = {number}, max(reach, (device, stop))
    return found


def _held_by_all(parts: list[_Part], ranks: Ranks) -> tuple[list[_Part], list[_Part]]:
    """Return the parts that all `ranks` have, in the first rank's order, and the others."""
    mine = {part.identity: part for part in parts}
    if not (count := int(ranks.first(torch.tensor([len(mine)], device="cpu")))):
        return [], parts
    padded = [*mine, *itertools.repeat(0, count - len(mine))][:count]
    firsts = ranks.first(torch.tensor(padded, device="cpu")).tolist()
    lacks = torch.tensor([each not in mine for each in firsts], dtype=torch.uint8, device="cpu")
    common = {
        each: mine[each]
        for each, is_lacking in zip(firsts, ranks.max(lacks).tolist(), strict=True)
        if not is_lacking
    }
    return list(common.values()), [part for part in parts if common.get(part.identity) is not part]


def _shares(parts: Sequence[_Part], count: int) -> list[list[_Part]]:
    """Cut the sequence of `parts` into `count` runs of nearly equal bytes."""
    total = sum(part.piece.tensor.nbytes for part in parts)
    shares: list[list[_Part]] = [[] for _ in range(count)]
    start = 0
    for part in parts:
        nbytes = part.piece.tensor.nbytes
        first, last = start * count // total, (start + nbytes - 1) * count // total
        if first < last and part.can_be_cut and part.piece.tensor.numel() > 1:
            inner = (total * k // count - start for k in range(first + 1, last + 1))
            for offset, rows in _cut(part, [0, *inner, nbytes]):
                shares[first + offset].append(rows)
        else:
            shares[(start + nbytes // 2) * count // total].append(part)
        start += nbytes
    return shares


def _cut(part: _Part, bounds: Sequence[int]) -> Iterator[tuple[int, _Part]]:
    """Yield the rows between each two `bounds`, which are in bytes, with the number of the pair."""
    tensor, window = part.piece.tensor, part.piece.window
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    rows = (bound * tensor.shape[dim] // tensor.nbytes for bound in bounds)
    for number, (start, stop) in enumerate(itertools.pairwise(rows)):
        if start < stop:
            offsets = tuple(at + start * (d == dim) for d, at in enumerate(window.offsets))
            piece = Piece(
                tensor.narrow(dim, start, stop - start), Window(window.global_shape, offsets)
            )
            yield number, _part(part.job, part.identity, piece, can_be_cut=True)


def _sent(tensor: Tensor) -> Sent:
    return Sent(tuple(tensor.shape), tensor.dtype, tensor)


def _staging_device(group: ProcessGroup, device: torch.device, ranks: Ranks) -> torch.device:
    """Return this rank's accelerator if the values are there and NCCL or its like serves it."""
    if backends_of(group).get(device.type, "gloo") == "gloo" or device.type == "cpu":
        return ranks.device_for(group)
    return rank_device(device, group)
