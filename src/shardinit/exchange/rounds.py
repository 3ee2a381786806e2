"""Bring windows of a sharded model to the ranks that read them.

The ranks go through *rounds* in step. In each, the readers announce the windows that they want, and
every rank sends the slices where those meet its own pieces. So no rank needs to know where the
others' pieces lie, and a failure travels with the next announcement.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.exchange.all_to_all import (
    SLICE_BYTES,
    AllToAll,
    StoppedError,
    TensorSlice,
    copy_values_,
)
from shardinit.exchange.catalog import Catalog, has_plain_values
from shardinit.layout import Chunk, Piece, chunks
from shardinit.ranks import Ranks, through_host
from shardinit.sources import LazyTensor, Progress, Read, Reader, Source, Tallies, TensorWindow

# A conversion's inputs can be far larger than its output. What does not fit is fetched when read.
_PREFETCH_BYTES = 64 * 2**20
# A strided view has thousands of small windows, which are read exactly as they were announced.
_MAX_SEARCHED = 16
# What a rank asks for in one round may all arrive at once, from as many ranks as there are.
_ROUND_BYTES = 2 * SLICE_BYTES


class _Wanted(NamedTuple):
    name: str
    window: Chunk


_State = Literal["between rounds", "in a round", "stopped"]
_Announcement = Sequence[_Wanted] | Literal["done", "failed"]


class Exchange(Source):
    """The source of a sharded model's tensors. During `run`, any rank can read any window.

    Values come from the first replica. With `prefers_own`, a rank reads a parameter from its own
    replica where that has the whole window.
    """

    def __init__(self, catalog: Catalog, ranks: Ranks, *, prefers_own: bool = False) -> None:
        self.catalog, self._ranks = catalog, ranks
        self._own = {c.name: c.pieces for c in reversed(catalog.copies)} if prefers_own else {}
        self._all_to_all = AllToAll(Ranks())  # until `run`
        self._prefetched: dict[str, dict[Chunk, Tensor]] = {}
        self._state: _State = "between rounds"
        self._has_started = False
        self._serving = Reader()  # of the deferred tensors that other ranks ask for

    def tied_tensors(self) -> list[list[LazyTensor]]:
        """Return a list for each tensor, with a lazy tensor for each name that it is tied to."""
        tied: dict[str, list[LazyTensor]] = {}
        for name, listing in self.catalog.listings.items():
            tensor = LazyTensor(name, listing.shape, listing.dtype, self, name)
            tied.setdefault(listing.first_name, []).append(tensor)
        return list(tied.values())

    def run(self, work: Callable[[], None], tallies: Tallies | None = None) -> None:
        """Call `work`, then serve other ranks until all are done. An error is raised on all.

        `tallies` notes what this rank reads from files for the others.
        """
        self._ranks = through_host(self._ranks)
        self._all_to_all = AllToAll(self._ranks)
        error, self._has_started, self._serving = None, True, Reader(tallies)
        try:
            work()
            while self._round("done"):
                pass
        except StoppedError as stopped:
            error = stopped.__cause__
        except (Exception, KeyboardInterrupt) as raised:
            if self._state == "in a round":  # the ranks are out of step, as after the death of one
                raise
            if self._state != "stopped":  # where closing a file fails too, all know already
                self._ranks.gather("failed")
            error = raised
        self._has_started, self._state = False, "between rounds"  # so that it can run again
        with self._ranks.fail_together(), self._serving:
            if error is not None:
                raise error

    def read_many(self, reads: Sequence[Read], reader: Reader, progress: Progress) -> None:
        """Fetch, in as few rounds as bounded memory allows, the windows that are not here."""
        missing, computed = [], []
        for read in reads:
            if (own := self.catalog.deferred.get(read.tensor.location)) is not None:
                computed.append(read._replace(tensor=own))
            elif (values := self._find_here(read)) is None:
                missing.append(read)
            else:
                copy_values_(read.out, values)
        for share in _by_round(missing):
            self._fetch(share)
        reader.read_many(computed)
        progress(sum(read.out.nbytes for read in reads))

    def prefetch(self, windows: Sequence[TensorWindow], reader: Reader) -> None:
        """Fetch in one round those `windows` that fit the budget. Keep them until the next call."""
        self._prefetched.clear()
        reads, room = [], _PREFETCH_BYTES
        largest_first = sorted(dict.fromkeys(windows), key=lambda w: -math.prod(w.window.shape))
        for tensor, (offsets, shape) in largest_first:
            nbytes = math.prod(shape) * tensor.dtype.itemsize
            if nbytes <= room and tensor.location not in self.catalog.deferred:
                out = torch.empty(shape, dtype=tensor.dtype, device="cpu")
                reads.append(Read(tensor, out, offsets))
                room -= nbytes
        if reads:
            self._fetch(reads)
        for read in reads:
            self._prefetched.setdefault(read.tensor.location, {})[read.window] = read.out

    def own_samples(self, name: str, numel: int) -> Iterator[tuple[Chunk, Tensor]]:
        """Yield a copy of the start of each part of `name` that this rank gives. No collectives."""
        listing, pieces = self.catalog.listings[name], self.catalog.pieces.get(name, ())
        given = [_window_of(piece) for piece in pieces]
        if name in self.catalog.serves:
            given = [Chunk((0,) * len(listing.shape), listing.shape)]
        for offsets, shape in given if listing.is_plain else ():
            for start in itertools.islice(chunks(shape, numel), 1):
                for window, values in self._held(name, start.shifted(offsets)):
                    out = torch.empty(window.shape, dtype=listing.dtype, device="cpu")
                    copy_values_(out, values)
                    yield window, out

    def _find_here(self, read: Read) -> Tensor | None:
        """Return the values of `read` if they are prefetched, or in this rank's own replica."""
        wanted, held = read.window, self._prefetched.get(read.tensor.location, {})
        if wanted in held:
            return held[wanted]
        own = ((_window_of(p), p.tensor) for p in self._own.get(read.tensor.location, ()))
        for window, values in itertools.islice(itertools.chain(held.items(), own), _MAX_SEARCHED):
            if window.overlap(wanted) == wanted:
                return values[wanted.within(window).slices]
        return None

    def _fetch(self, reads: Sequence[Read]) -> None:
        wanted = [_Wanted(read.tensor.location, read.window) for read in reads]
        if not self._has_started:
            raise CheckpointError(
                "To lay out its files, the model's library asks for the values of "
                f"{wanted[0].name}, which only the ranks together have. Save with "
                "torch.distributed.checkpoint."
            )
        self._round(wanted, [read.out for read in reads])

    def _round(self, mine: _Announcement, outs: Sequence[Tensor] = ()) -> bool:
        """Fill `outs` with the windows of `mine`. Return whether any rank wanted something."""
        lacking = [out.numel() for out in outs]

        def receive(item: TensorSlice) -> None:
            copy_values_(outs[item.number][item.place.slices], item.values)
            lacking[item.number] -= item.values.numel()

        self._state, error = "in a round", None
        try:
            everyone = dict(self._ranks.gather(mine))
            if "failed" in everyone.values():
                raise StoppedError
            readers = {rank: each for rank, each in everyone.items() if not isinstance(each, str)}
            if readers:
                error = self._all_to_all.exchange(self._slices(readers), receive)
        except StoppedError:
            self._state = "stopped"
            raise
        self._state = "between rounds" if readers else "stopped"
        if error is not None:
            raise error
        if not isinstance(mine, str) and any(lacking):
            name = next(wanted.name for wanted, count in zip(mine, lacking, strict=True) if count)
            raise CheckpointError(
                f"The ranks' shards of {name} do not add up to the whole tensor. Every rank of its "
                "mesh must have it in its model, with the same placements."
            )
        return bool(readers)

    def _slices(
        self, readers: Mapping[int, Sequence[_Wanted]]
    ) -> Iterator[tuple[int, TensorSlice]]:
        for rank, windows in readers.items():
            for number, (name, window) in enumerate(windows):
                for part, values in self._held(name, window):
                    yield rank, TensorSlice(number, part.within(window), values)

    def _held(self, name: str, window: Chunk) -> Iterator[tuple[Chunk, Tensor]]:
        """Yield the parts of `window` that this rank gives, each of at most `SLICE_BYTES`."""
        if name in self.catalog.serves:
            lazy = self.catalog.deferred[name]
            for part in chunks(window.shape, SLICE_BYTES // lazy.dtype.itemsize):
                part = part.shifted(window.offsets)
                values = torch.empty(part.shape, dtype=lazy.dtype, device="cpu")
                self._serving.read_many([Read(lazy, values, part.offsets)])
                yield part, values
        for piece in self.catalog.pieces.get(name, ()):
            if not has_plain_values(piece.tensor):
                raise CheckpointError(
                    f"{name} is quantised or sparse ({type(piece.tensor).__name__}, "
                    f"{piece.tensor.layout}), and safetensors holds only plain tensors. "
                    "Save this model with torch.distributed.checkpoint."
                )
            held = _window_of(piece)
            common = held.overlap(window)
            if all(size > 0 for size in common.shape):
                for part in chunks(common.shape, SLICE_BYTES // piece.tensor.itemsize):
                    part = part.shifted(common.offsets)
                    yield part, piece.tensor[part.within(held).slices]


def _window_of(piece: Piece) -> Chunk:
    return Chunk(tuple(piece.window.offsets), tuple(piece.tensor.shape))


def _by_round(reads: Sequence[Read]) -> Iterator[list[Read]]:
    """Cut `reads` into lists for which at most `_ROUND_BYTES` travel."""
    share: list[Read] = []
    room = _ROUND_BYTES
    for tensor, out, offsets in reads:
        for part in chunks(out.shape, _ROUND_BYTES // tensor.dtype.itemsize):
            if (nbytes := math.prod(part.shape) * tensor.dtype.itemsize) > room:
                yield share
                share, room = [], _ROUND_BYTES
            share.append(Read(tensor, out[part.slices], part.shifted(offsets).offsets))
            room -= nbytes
    if share:
        yield share
