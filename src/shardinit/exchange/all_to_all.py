"""Send slices of tensors from any rank to any other, a bounded number of bytes at a time."""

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
from shardinit.ranks import Ranks, through_host

SLICE_BYTES = 16 * 2**20
_SEND_BYTES = 2 * SLICE_BYTES  # in one collective, however many ranks want this one's values
_ALIGNMENT = 16


class TensorSlice(NamedTuple):
    """Some of the values of a window that a rank has asked for."""

    number: int  # of the window, in the receiver's list
    place: Chunk  # within that window
    values: Tensor


class StoppedError(Exception):
    """Raised on every rank when one fails. On that rank, its `__cause__` is the real error."""


class _Status(IntEnum):
    ALL_SENT = 0
    HAS_MORE = 1
    FAILED = 2


class AllToAll:
    """Sends slices within the one group of `ranks`. With no group, a rank only serves itself.

    All ranks make it together. Slices travel through the host, and never through NCCL.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._group = next(iter(through_host(ranks).groups), None)
        self._own, self._members = ranks.global_rank(), [ranks.global_rank()]
        if self._group is not None:
            self._members = dist.get_process_group_ranks(self._group)
        self._buffers: dict[str, Tensor] = {}

    def exchange(
        self, outgoing: Iterator[tuple[int, TensorSlice]], receive: Callable[[TensorSlice], None]
    ) -> BaseException | None:
        """Send each slice to its global rank, and `receive` those for this one. Collective.

        If `outgoing` or `receive` raises, every rank raises `StoppedError`. An error in receiving
        the last batch is returned instead, since the other ranks have already finished.
        """
        status = _Status.HAS_MORE
        error: BaseException | None = None
        while status == _Status.HAS_MORE:
            if error is None:
                try:
                    batch, status = self._take(outgoing, receive)
                    sent, sizes = self._pack(batch)
                except (Exception, KeyboardInterrupt) as raised:
                    error = raised
            if error is not None:
                status, sizes = _Status.FAILED, [(0, 0)] * len(self._members)
            their_sizes, status = self._announce(sizes, status)
            if status == _Status.FAILED:
                raise StoppedError from error
            if len(self._members) > 1:
                counts = [total for _, total in their_sizes]
                received = self._buffer("received", sum(counts))
                dist.all_to_all_single(
                    received, sent, counts, [total for _, total in sizes], group=self._group
                )
                messages = zip(received.split(counts), their_sizes, strict=True)
                try:
                    for message, (label_bytes, _) in messages:
                        for item in _unpack(message, label_bytes) if label_bytes else ():
                            receive(item)
                except (Exception, KeyboardInterrupt) as raised:
                    error = raised
        return error

    def _take(
        self, outgoing: Iterator[tuple[int, TensorSlice]], receive: Callable[[TensorSlice], None]
    ) -> tuple[dict[int, list[TensorSlice]], _Status]:
        """Collect the next batch for other ranks, and receive this rank's own slices at once."""
        batch: dict[int, list[TensorSlice]] = {rank: [] for rank in self._members}
        nbytes = 0
        for rank, item in outgoing:
            if rank == self._own:
                receive(item)
                continue
            batch[rank].append(item)
            nbytes += item.values.numel() * item.values.itemsize
            if nbytes >= _SEND_BYTES:
                return batch, _Status.HAS_MORE
        return batch, _Status.ALL_SENT

    def _pack(self, batch: dict[int, list[TensorSlice]]) -> tuple[Tensor, list[tuple[int, int]]]:
        """Return one buffer of messages, and for each rank the bytes of its labels and in all.

        A message is the pickled labels of its slices, and then their values.
        """
        parts, sizes = [], []
        for slices in batch.values():
            message = [item.values for item in slices]
            if slices:
                labels = pickle.dumps([(p.number, p.place, p.values.dtype) for p in slices])
                message.insert(0, torch.frombuffer(bytearray(labels), dtype=torch.uint8))
            total = sum(_padded(part.shape, part.dtype) for part in message)
            sizes.append((len(labels) if slices else 0, total))
            parts += message
        rest = sent = self._buffer("sent", sum(total for _, total in sizes))
        for part in parts:
            slot, rest = _cut(rest, part.shape, part.dtype)
            copy_values_(slot, part)
        return sent, sizes

    def _announce(
        self, sizes: list[tuple[int, int]], status: _Status
    ) -> tuple[list[tuple[int, int]], _Status]:
        """Return the sizes of the messages for this rank, and the worst status of any rank."""
        if len(self._members) == 1:
            return sizes, status
        mine = torch.tensor([(*size, status) for size in sizes], device="cpu")
        theirs = torch.zeros_like(mine)
        dist.all_to_all_single(theirs, mine, group=self._group)
        rows = theirs.tolist()
        return [(row[0], row[1]) for row in rows], _Status(max(row[2] for row in rows))

    def _buffer(self, use: str, nbytes: int) -> Tensor:
        """Return a reused buffer, since fresh memory costs more than the copy into it."""
        if use not in self._buffers or len(self._buffers[use]) < nbytes:
            self._buffers.pop(use, None)
            self._buffers[use] = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return self._buffers[use][:nbytes]


def copy_values_(out: Tensor, values: Tensor) -> None:
    """Copy bit for bit. A wrapper subclass, or another device, goes through `Tensor.copy_`."""
    if has_own_data(values) and values.device == out.device:
        copy_(out, values)
    else:
        out.copy_(values)


def _unpack(message: Tensor, label_bytes: int) -> Iterator[TensorSlice]:
    labels, rest = _cut(message, (label_bytes,), torch.uint8)
    for number, place, dtype in pickle.loads(raw_bytes(labels)):
        values, rest = _cut(rest, place.shape, dtype)
        yield TensorSlice(number, place, values)


def _cut(buffer: Tensor, shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return a tensor at the start of `buffer`, and the rest of the buffer."""
    tensor = buffer[: math.prod(shape) * dtype.itemsize].view(dtype).view(tuple(shape))
    return tensor, buffer[_padded(shape, dtype) :]


def _padded(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
