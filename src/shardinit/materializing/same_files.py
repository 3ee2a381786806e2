"""Make sure that all ranks read one checkpoint, or equal copies of it."""

import contextlib
import itertools
import logging
import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.layout import Chunk, chunks
from shardinit.materializing.progress import progress_bar
from shardinit.messages import listed
from shardinit.ranks import Ranks, identify
from shardinit.sources import LazyTensor, Read, Reader

logger = logging.getLogger("shardinit")

_BLOCK_BYTES = 2**20
_BATCH = 16  # blocks that are in memory together
_ROUND = 64  # blocks that a rank reads between two collectives
_UNREAD = -(2**62)  # below every checksum and its negation

_Name = tuple[str, int]  # a key, and how many tensors of other checkpoints had it before


class _Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Team(NamedTuple):
    """The ranks that share this rank's copy, and divide the reading of it."""

    members: list[int]
    smallest: int  # the size of the smallest of all teams


def check_same_files(
    tensors: Iterable[LazyTensor], ranks: Ranks, progress: bool | None = None
) -> None:
    """Raise on every rank if a tensor that several read differs between their files.

    Ranks that see the same files make one small all-reduce. Copies with stored checksums are
    compared by those. Any others are read whole, once each.
    """
    mine = _by_name(tensors)
    stamps = {name: saved.stamp for name, saved in mine.items()}
    copy = identify(sorted(stamps.items()))
    if ranks.all_equal(copy) or not (doubted := ranks.differences(stamps, same_keys=False)):
        return
    mine = {name: saved for name, saved in mine.items() if name in doubted}
    specs = {name: _Spec(saved.shape, saved.dtype) for name, saved in mine.items()}
    _refuse(ranks.differences(specs, same_keys=False))
    unsummed = ranks.merge({name: specs[name] for name, s in mine.items() if s.checksum is None})
    stored = {n: s.checksum.total for n, s in mine.items() if s.checksum and n not in unsummed}
    _refuse(ranks.differences(stored, same_keys=False))
    if not unsummed:
        return
    copy_of = dict(ranks.gather(copy))
    members = [rank for rank, theirs in copy_of.items() if theirs == copy]
    team = _Team(members, min(Counter(copy_of.values()).values()))
    # In an order that mixes the pipeline stages, so that they read at the same time.
    compared = {name: unsummed[name][1] for name in sorted(unsummed, key=identify)}
    differing = ranks.differences(
        _differing_blocks(compared, mine, team, ranks, progress), same_keys=False
    )
    first_of = {theirs: rank for rank, theirs in reversed(copy_of.items())}
    _refuse(
        {
            name: {checksum: first_of[copy_of[rank]] for checksum, rank in readers.items()}
            for name, readers in differing.items()
        }
    )


def _refuse(disputed: Mapping[_Name, Mapping[Any, int]]) -> None:
    if disputed:
        shown = listed(
            "{} (ranks {} and {})".format(key, *sorted(holders.values()))
            for (key, _), holders in disputed.items()
        )
        raise CheckpointError(
            f"The ranks disagree on the saved values of {shown}: their copies of the checkpoint "
            "differ. Give every rank the same files."
        )


def _by_name(tensors: Iterable[LazyTensor]) -> dict[_Name, LazyTensor]:
    counts: Counter[str] = Counter()
    named = {}
    for saved in dict.fromkeys(tensors):
        if saved.verify:
            named[saved.key, counts[saved.key]] = saved
        counts[saved.key] += 1
    return named


def _differing_blocks(
    compared: Mapping[_Name, _Spec],
    mine: Mapping[_Name, LazyTensor],
    team: _Team,
    ranks: Ranks,
    progress: bool | None,
) -> dict[_Name, int]:
    """Return the checksum of each tensor's first differing block, where this rank has read that.

    The ranks go through the blocks in short rounds, so none waits for long in one collective.
    """
    total = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in compared.values())
    logger.info("Comparing the ranks' copies of %d tensors (%d bytes).", len(compared), total)
    place, blocks = team.members.index(ranks.global_rank()), _blocks(compared)
    found: dict[_Name, int | None] = {}
    with contextlib.ExitStack() as stack:
        with ranks.fail_together():
            advance = stack.enter_context(progress_bar("compare copies", lambda: total, progress))
            reader = stack.enter_context(Reader())
            memory = torch.empty(_BATCH, _BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        while taken := list(itertools.islice(blocks, _ROUND * team.smallest)):
            with ranks.fail_together():
                own = [
                    n for n in range(place, len(taken), len(team.members)) if taken[n][0] in mine
                ]
                wanted = [(mine[taken[n][0]], taken[n][1]) for n in own]
                sums = dict(zip(own, _checksums(wanted, reader, memory), strict=True))
                advance(sum(math.prod(b.shape) * compared[n].dtype.itemsize for n, b in taken))
            rows = [(sums[n], -sums[n]) if n in sums else (_UNREAD,) * 2 for n in range(len(taken))]
            extremes = ranks.max(torch.tensor(rows, device="cpu"))
            for number in (extremes[:, 0] > -extremes[:, 1]).nonzero().flatten().tolist():
                found.setdefault(taken[number][0], sums.get(number))
        with ranks.fail_together():
            stack.close()
    return {name: checksum for name, checksum in found.items() if checksum is not None}


def _blocks(specs: Mapping[_Name, _Spec]) -> Iterator[tuple[_Name, Chunk]]:
    for name, (shape, dtype) in specs.items():
        if all(shape):
            yield from ((name, block) for block in chunks(shape, _BLOCK_BYTES // dtype.itemsize))


def _checksums(
    blocks: Sequence[tuple[LazyTensor, Chunk]], reader: Reader, memory: torch.Tensor
) -> Iterator[int]:
    for start in range(0, len(blocks), len(memory)):
        reads = []
        for row, (saved, block) in zip(memory, blocks[start:], strict=False):
            values = row.view(saved.dtype)[: math.prod(block.shape)]
            reads.append(Read(saved, values.view(block.shape), block.offsets))
        reader.read_many(reads)
        yield from (zlib.crc32(raw_bytes(read.out)) for read in reads)
