"""Make sure that all ranks read one checkpoint, or equal copies of it."""

import itertools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch

from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.layout import Chunk, chunks
from shardinit.messages import listed
from shardinit.ranks import Ranks, identify
from shardinit.sources import LazyTensor, Read, Reader

_BLOCK_BYTES = 2**18
_BATCH = 64  # blocks

_Name = tuple[str, int]  # a key, and how many tensors of other checkpoints had it before


def check_same_files(tensors: Iterable[LazyTensor], ranks: Ranks) -> None:
    """Raise on every rank if a tensor that several read differs between their files.

    Ranks that see the same files make one small all-reduce, and read nothing. Otherwise the ranks
    that share a copy divide its checksums among them, in a constant number of collectives.
    """
    mine = _by_name(tensors)
    stamps = {name: saved.stamp for name, saved in mine.items()}
    copy = identify(sorted(stamps.items()))
    if ranks.all_equal(copy):
        return
    copy_of = dict(ranks.gather(copy))
    sharers: dict[int, list[int]] = defaultdict(list)
    for rank, theirs in copy_of.items():
        sharers[theirs].append(rank)
    place, team = sharers[copy].index(ranks.global_rank()), len(sharers[copy])
    copies = [held for _, held in ranks.gather(None if place else stamps) if held]
    if not (doubted := _with_several_stamps(copies)):
        return
    with ranks.fail_together():
        compared = {name: mine[name] for name in sorted(doubted & mine.keys())}
        count = sum(1 for _ in _blocks(compared))
        first, last = (count * (place + step) // team for step in (0, 1))
        sums = _checksums(itertools.islice(_blocks(compared), first, last))
    totals: dict[_Name, Counter[int]] = defaultdict(Counter)
    for rank, theirs_by_name in ranks.gather(sums):
        for name, checksum in theirs_by_name.items():
            totals[name][copy_of[rank]] += checksum
    disputed = []
    for (key, _), by_copy in totals.items():
        holders = {checksum: sharers[each][0] for each, checksum in reversed(by_copy.items())}
        if len(holders) > 1:
            disputed.append("{} (ranks {} and {})".format(key, *sorted(holders.values())))
    if disputed:
        raise CheckpointError(
            f"The ranks disagree on the saved values of {listed(disputed)}: their copies of the "
            "checkpoint differ. Give every rank the same files."
        )


def _by_name(tensors: Iterable[LazyTensor]) -> dict[_Name, LazyTensor]:
    counts: Counter[str] = Counter()
    named = {}
    for saved in dict.fromkeys(tensors):
        named[saved.key, counts[saved.key]] = saved
        counts[saved.key] += 1
    return named


def _with_several_stamps(copies: Iterable[Mapping[_Name, bytes]]) -> set[_Name]:
    first: dict[_Name, bytes] = {}
    return {
        name
        for held in copies
        for name, stamp in held.items()
        if first.setdefault(name, stamp) != stamp
    }


def _blocks(tensors: Mapping[_Name, LazyTensor]) -> Iterator[tuple[_Name, LazyTensor, Chunk]]:
    for name, saved in tensors.items():
        if saved.nbytes:
            blocks = chunks(saved.shape, _BLOCK_BYTES // saved.dtype.itemsize)
            yield from ((name, saved, block) for block in blocks)


def _checksums(blocks: Iterator[tuple[_Name, LazyTensor, Chunk]]) -> Counter[_Name]:
    """Return each tensor's sum over its blocks' checksums, which ranks can divide in any way."""
    sums: Counter[_Name] = Counter()
    memory = torch.empty(_BATCH, _BLOCK_BYTES, dtype=torch.uint8, device="cpu")
    with Reader() as reader:
        while batch := list(zip(memory, blocks, strict=False)):
            reads = []
            for row, (_, saved, block) in batch:
                values = row.view(saved.dtype)[: math.prod(block.shape)]
                reads.append(Read(saved, values.view(block.shape), block.offsets))
            reader.read_many(reads)
            for row, (name, saved, block) in batch:
                data = raw_bytes(row[: math.prod(block.shape) * saved.dtype.itemsize])
                sums[name] += identify(block, saved.dtype, zlib.crc32(data))
    return sums
