"""Add up what the ranks have read, and compare it with the stored checksums."""

import math
from collections.abc import Iterable, Sequence

import torch

from shardinit.layout import chunks
from shardinit.ranks import Ranks, identify
from shardinit.sources.checksums import Tally, packed, refuse_damaged
from shardinit.sources.lazy_tensors import LazyTensor, Read, Reader, Tallies

_CHUNK_BYTES = 16 * 2**20


def verify_reads(tallies: Tallies, ranks: Ranks, expected: Iterable[LazyTensor] = ()) -> None:
    """Raise on every rank if a tensor that they read whole between them fails its checksum.

    Every rank calls it, and it makes a constant number of collectives. It reads nothing, unless
    the ranks' windows overlap unevenly, so that their sums tell nothing: one rank then reads that
    tensor again.

    Args:
        tallies: What this rank's readers have read.
        ranks: Those that have read the tensors between them.
        expected: The tensors that any rank may have read. If all ranks know the same ones, they
            need not exchange lists.
    """
    known = {tensor.checksum for tensor in expected if tensor.checksum} | tallies.keys()
    mine = {identify(c.save_id, c.key, c.shape, c.total): c for c in known}
    names = sorted(mine if ranks.all_equal(sorted(mine)) else ranks.merge(dict.fromkeys(mine)))
    checksums = [mine.get(name) for name in names]
    own = [tallies[c][1] if c in tallies else Tally() for c in checksums]
    # Groups of several meshes count each rank several times. The last row tells how often.
    (lowest,) = (-ranks.max(torch.tensor([-ranks.global_rank()], device="cpu"))).tolist()
    rows = ranks.sum(packed([*own, Tally(count=int(lowest == ranks.global_rank()))])).tolist()
    *totals, repeats = (Tally(*row) for row in rows)
    pairs = list(zip(checksums, totals, strict=True))
    uneven = {
        number: tallies[c][0]
        for number, (c, tally) in enumerate(pairs)
        if c and c in tallies and _may_be_whole_but_uneven(tally, c.shape, repeats.count)
    }
    with ranks.fail_together() as has_uneven:
        has_uneven.is_set = bool(uneven)
        refuse_damaged(c for c, tally in pairs if c and tally.contradicts(c))
    if has_uneven.is_set:
        bids = [identify(ranks.global_rank(), n) if n in uneven else -1 for n in range(len(names))]
        highest = ranks.max(torch.tensor(bids, device="cpu")).tolist()
        with ranks.fail_together():
            _read_whole([tensor for n, tensor in uneven.items() if bids[n] == highest[n]])


def _may_be_whole_but_uneven(tally: Tally, shape: tuple[int, ...], repeats: int) -> bool:
    has_ends = tally.firsts and tally.lasts
    is_enough = tally.count >= repeats * math.prod(shape)
    return bool(has_ends and is_enough and not tally.times_read(shape))


def _read_whole(tensors: Sequence[LazyTensor]) -> None:
    with Reader.verifying() as reader:
        for tensor in tensors:
            for chunk in chunks(tensor.shape, _CHUNK_BYTES // tensor.dtype.itemsize):
                out = torch.empty(chunk.shape, dtype=tensor.dtype, device="cpu")
                reader.read_many([Read(tensor, out, chunk.offsets)])
