"""Send parts of tensors from any rank to any other, a bounded number of bytes at a time."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardinit._torch import has_own_data
from shardinit.dtypes import copy_, raw_bytes
from shardinit.layout import Chunk
from shardinit.ranks import Ranks

PARCEL_BYTES = 16 * 2**20
_SEND_BYTES = 2 * PARCEL_BYTES  # in one collective, however many ranks want this one's values
_ALIGNMENT = 16


class Parcel(NamedTuple):
    """The values for one `place` in the receiver's window of this `number`."""

    number: int
    place: Chunk
    values: Tensor


class StoppedError(Exception):
    """A rank has failed, and all know it. On that rank, its error is the cause of this one."""


class _Status(IntEnum):
    ALL_SENT = 0
    HAS_MORE = 1
    FAILED = 2


class Courier:
    """Carries parcels within the one group of `ranks`, if it has any."""

    def __init__(self, ranks: Ranks) -> None:
        self._group = next(iter(ranks.groups), None)
        self._own, self._members = ranks.global_rank(), [ranks.global_rank()]
        self._device = torch.device("cpu")
        if self._group is not None:
            self._members = dist.get_process_group_ranks(self._group)
            self._device = ranks.device_for(self._group)
        self._buffers: dict[str, Tensor] = {}

    def swap(
        self, outgoing: Iterator[tuple[int, Parcel]], receive: Callable[[Parcel], None]
    ) -> None:
        """Send each parcel to its global rank, and `receive` those for this one. Collective."""
        status = _Status.HAS_MORE
        while status == _Status.HAS_MORE:
            error = None
            try:
                load, status = self._take(outgoing, receive)
                sent, sizes = self._pack(load)
            except (Exception, KeyboardInterrupt) as raised:
                error, status, sizes = raised, _Status.FAILED, [(0, 0)] * len(self._members)
            their_sizes, status = self._announce(sizes, status)
            if status == _Status.FAILED:
                raise StoppedError from error
            if len(self._members) > 1:
                counts = [total for _, total in their_sizes]
                received = self._buffer("received", sum(counts))
                dist.all_to_all_single(
                    received, sent, counts, [total for _, total in sizes], group=self._group
                )
                for message, (labels, _) in zip(received.split(counts), their_sizes, strict=True):
                    for parcel in _unpack(message, labels) if labels else ():
                        receive(parcel)

    def _take(
        self, outgoing: Iterator[tuple[int, Parcel]], receive: Callable[[Parcel], None]
    ) -> tuple[dict[int, list[Parcel]], _Status]:
        load: dict[int, list[Parcel]] = {rank: [] for rank in self._members}
        nbytes = 0
        for rank, parcel in outgoing:
            if rank == self._own:
                receive(parcel)
                continue
            load[rank].append(parcel)
            nbytes += parcel.values.numel() * parcel.values.itemsize
            if nbytes >= _SEND_BYTES:
                return load, _Status.HAS_MORE
        return load, _Status.ALL_SENT

    def _pack(self, load: dict[int, list[Parcel]]) -> tuple[Tensor, list[tuple[int, int]]]:
        """A message for each rank: pickled labels, then the values. Also its two sizes."""
        parts, sizes = [], []
        for parcels in load.values():
            message = [parcel.values for parcel in parcels]
            if parcels:
                labels = pickle.dumps([(p.number, p.place, p.values.dtype) for p in parcels])
                message.insert(0, torch.frombuffer(bytearray(labels), dtype=torch.uint8))
            total = sum(_padded(part.shape, part.dtype) for part in message)
            sizes.append((len(labels) if parcels else 0, total))
            parts += message
        rest = sent = self._buffer("sent", sum(total for _, total in sizes))
        for part in parts:
            slot, rest = _cut(rest, part.shape, part.dtype)
            copy_values_(slot, part)
        return sent, sizes

    def _announce(
        self, sizes: list[tuple[int, int]], status: _Status
    ) -> tuple[list[tuple[int, int]], _Status]:
        """The sizes of the messages for this rank, and the worst status of any rank."""
        if len(self._members) == 1:
            return sizes, status
        mine = torch.tensor([(*size, status) for size in sizes], device=self._device)
        theirs = torch.zeros_like(mine)
        dist.all_to_all_single(theirs, mine, group=self._group)
        rows = theirs.tolist()
        return [(row[0], row[1]) for row in rows], _Status(max(row[2] for row in rows))

    def _buffer(self, use: str, nbytes: int) -> Tensor:
        """Kept between calls, since fresh memory costs more than the copy into it."""
        if use not in self._buffers or len(self._buffers[use]) < nbytes:
            self._buffers.pop(use, None)
            self._buffers[use] = torch.empty(nbytes, dtype=torch.uint8, device=self._device)
        return self._buffers[use][:nbytes]


def copy_values_(out: Tensor, values: Tensor) -> None:
    """Copy the bits. A wrapper subclass is asked for its values, in its own way."""
    if has_own_data(values) and values.device == out.device:
        copy_(out, values)
    else:
        out.copy_(values)


def _unpack(message: Tensor, label_bytes: int) -> Iterator[Parcel]:
    labels, rest = _cut(message, (label_bytes,), torch.uint8)
    for number, place, dtype in pickle.loads(raw_bytes(labels)):
        values, rest = _cut(rest, place.shape, dtype)
        yield Parcel(number, place, values)


def _cut(buffer: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A tensor at the start of `buffer`, and what lies after it."""
    tensor = buffer[: math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))
    return tensor, buffer[_padded(shape, dtype) :]


def _padded(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
