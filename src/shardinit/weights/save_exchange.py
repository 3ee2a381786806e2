"""Bring windows of a sharded model to the ranks that write them.

The ranks go through *rounds* in step. In each, the writers announce the windows that they want, and
every rank sends the *parcels* where those meet its own pieces. So no rank needs to know where the
others' pieces lie, and a failure travels with the next announcement.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardinit.checkpoint import Read, Saved
from shardinit.dtypes import as_bits, copy_
from shardinit.errors import CheckpointError
from shardinit.layout import Chunk, Ranks, chunks
from shardinit.weights.save_catalog import Catalog, has_plain_values
from shardinit.weights.save_parcels import PARCEL_BYTES, Courier, Parcel, StoppedError, copy_values_


class _Wanted(NamedTuple):
    name: str
    window: Chunk


_Announcement = Sequence[_Wanted] | Literal["done", "failed"]


@dataclass(frozen=True)
class _Source:
    """The reader of one of the model's own tensors."""

    name: str
    read_: Callable[[_Wanted, Tensor], None]

    def __call__(self, saved: Saved, out: Tensor, offsets: tuple[int, ...]) -> None:
        self.read_(_Wanted(self.name, Chunk(tuple(offsets), tuple(out.shape))), out)


class Exchange:
    """The model's tensors as `Saved` ones, which `read_` can read on any rank during `run`."""

    def __init__(self, catalog: Catalog, ranks: Ranks) -> None:
        self._catalog, self._ranks = catalog, ranks
        self._courier = Courier(ranks)
        self._fetched: dict[_Wanted, Tensor] = {}
        self._missed: list[_Wanted] | None = None
        self._state: Literal["between rounds", "in a round", "stopped"] = "between rounds"

    def tied_tensors(self) -> list[list[Saved]]:
        """For each tensor, a copy under each of its names."""
        tied: dict[str, list[Saved]] = {}
        for name, listing in self._catalog.listings.items():
            saved = Saved(name, listing.shape, listing.dtype, _Source(name, self._read_source_))
            tied.setdefault(listing.first_name, []).append(saved)
        return list(tied.values())

    def run(self, work: Callable[[], None]) -> None:
        """Do `work`, then serve the others until all are done. One's error is raised on all."""
        error = None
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
        with self._ranks.fail_together():
            if error is not None:
                raise error

    def read_(self, reads: Sequence[Read]) -> None:
        """Serve `reads` of the model's tensors, or of anything that is made from them.

        A conversion is run once to learn which windows it needs, and again when they are here.
        """
        while reads:
            outs: list[tuple[_Wanted, Tensor]] = []
            needed: dict[_Wanted, Tensor] = {}
            again = []
            for read in reads:
                if isinstance(source := read.tensor.reader, _Source):
                    window = Chunk(read.offsets, tuple(read.out.shape))
                    outs.append((_Wanted(source.name, window), read.out))
                elif missed := self._attempt(read):
                    again.append(read)
                    needed |= {wanted: self._allocate(wanted) for wanted in missed}
            if outs := [*outs, *needed.items()]:
                self._round([wanted for wanted, _ in outs], [out for _, out in outs])
            self._fetched |= needed
            reads = again
        self._fetched.clear()

    def _attempt(self, read: Read) -> list[_Wanted]:
        missed: list[_Wanted] = []
        self._missed = missed
        try:
            read.tensor.read_(read.out, read.offsets)
        finally:
            self._missed = None
        return missed

    def _read_source_(self, wanted: _Wanted, out: Tensor) -> None:
        if self._missed is None:
            raise CheckpointError(
                f"To lay out its files, the model's library asks for the values of {wanted.name}, "
                "which only the ranks together have. Save with torch.distributed.checkpoint."
            )
        if wanted in self._fetched:
            copy_(out, self._fetched[wanted])
        else:
            self._missed.append(wanted)
            as_bits(out).zero_()  # the conversion goes on, and might use them as indices

    def _allocate(self, wanted: _Wanted) -> Tensor:
        dtype = self._catalog.listings[wanted.name].dtype
        return torch.empty(wanted.window.shape, dtype=dtype, device="cpu")

    def _round(self, mine: _Announcement, outs: Sequence[Tensor] = ()) -> bool:
        """Fill `outs` with the windows of `mine`. Return whether any rank wanted something."""
        lacking = [out.numel() for out in outs]

        def receive(parcel: Parcel) -> None:
            copy_values_(outs[parcel.number][parcel.place.slices], parcel.values)
            lacking[parcel.number] -= parcel.values.numel()

        self._state = "in a round"
        try:
            everyone = dict(self._ranks.gather(mine))
            if "failed" in everyone.values():
                raise StoppedError
            writers = {rank: each for rank, each in everyone.items() if not isinstance(each, str)}
            if writers:
                self._courier.swap(self._parcels(writers), receive)
        except StoppedError:
            self._state = "stopped"
            raise
        self._state = "between rounds" if writers else "stopped"
        if not isinstance(mine, str) and any(lacking):
            name = next(wanted.name for wanted, count in zip(mine, lacking, strict=True) if count)
            raise CheckpointError(
                f"The ranks' shards of {name} do not add up to the whole tensor. Every rank of its "
                "mesh must have it in its model, with the same placements."
            )
        return bool(writers)

    def _parcels(self, writers: Mapping[int, Sequence[_Wanted]]) -> Iterator[tuple[int, Parcel]]:
        for rank, windows in writers.items():
            for number, (name, window) in enumerate(windows):
                for part, values in self._held(name, window):
                    yield rank, Parcel(number, part.within(window), values)

    def _held(self, name: str, window: Chunk) -> Iterator[tuple[Chunk, Tensor]]:
        """The parts of `window` that this rank gives, none larger than a parcel."""
        for piece in self._catalog.pieces.get(name, ()):
            if not has_plain_values(piece.tensor):
                raise CheckpointError(
                    f"{name} is quantised or sparse ({type(piece.tensor).__name__}, "
                    f"{piece.tensor.layout}), and safetensors holds only plain tensors. "
                    "Save this model with torch.distributed.checkpoint."
                )
            held = Chunk(tuple(piece.window.offsets), tuple(piece.tensor.shape))
            common = held.overlap(window)
            if all(size > 0 for size in common.shape):
                for part in chunks(common.shape, PARCEL_BYTES // piece.tensor.itemsize):
                    part = part.shifted(common.offsets)
                    yield part, piece.tensor[part.within(held).slices]
