"""Stream lazy tensors to safetensors files, a chunk at a time.

The safetensors library wants a whole file's tensors in memory, so the format is written here: the
header's length as 8 little-endian bytes, the header in JSON, and the data in row-major order.
The header holds checksums, so it is written blank at first, and again once they are known.
"""

import contextlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.formats import BLANK_SAVE_ID, DTYPES, checksum_metadata
from shardinit.kernels import memory_sum
from shardinit.layout import chunks
from shardinit.messages import listed
from shardinit.sources import LazyTensor, Progress, Read, Reader, Tallies
from shardinit.storage import create_staged, overwrite_start
from shardinit.stream import contiguous_strides

_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class WeightsFile:
    """One safetensors file. `name` is its path in the folder."""

    name: str
    tensors: Sequence[LazyTensor]
    metadata: Mapping[str, str]


def can_store(dtype: torch.dtype) -> bool:
    return dtype in _CODES


def check_dtypes(tensors: Iterable[LazyTensor]) -> None:
    if odd := [f"{t.key} ({t.dtype})" for t in tensors if not can_store(t.dtype)]:
        raise CheckpointError(f"safetensors cannot store the dtypes of {listed(odd)}.")


def write_weights(
    staging: Path,
    files: Iterable[WeightsFile],
    chunk_bytes: int,
    progress: Progress,
    tallies: Tallies | None,
) -> dict[str, dict[str, int]]:
    """Stage `files` with blank checksums, and return the real ones by file name and key.

    One buffer of `chunk_bytes` is filled while the other is hashed and written.
    """
    sums: dict[str, dict[str, int]] = {}
    buffers = [torch.empty(chunk_bytes, dtype=torch.uint8, device="cpu") for _ in range(2)]
    for file in files:
        own = sums[file.name] = {tensor.key: 0 for tensor in file.tensors}
        with (
            create_staged(staging, file.name) as stream,
            ThreadPoolExecutor(2) as pool,
            Reader(tallies) as reader,
        ):
            pending = [pool.submit(_append, stream, header_of(file, own))]
            for reads, filled in _batches(_in_order(file), itertools.cycle(buffers)):
                reader.read_many(reads, progress)
                for task in pending:
                    task.result()
                data = raw_bytes(filled)
                pending = [pool.submit(_append, stream, data), pool.submit(_hash, reads, data, own)]
            for task in pending:
                task.result()
    return sums


def finish_header(staging: Path, file: WeightsFile, sums: Mapping[str, int], save_id: str) -> None:
    """Put the checksums and the id into a staged file."""
    overwrite_start(staging, file.name, header_of(file, sums, save_id))


def _in_order(file: WeightsFile) -> list[LazyTensor]:
    return sorted(file.tensors, key=lambda t: -t.dtype.itemsize)  # keeps each one aligned


def _hash(reads: Sequence[Read], data: memoryview, sums: dict[str, int]) -> None:
    """Add to `sums` the hashes of `reads`, whose values lie end to end in `data`."""
    for read in reads:
        if numel := read.out.numel():
            itemsize = read.out.itemsize
            start = read.window.start(contiguous_strides(read.tensor.shape))
            sums[read.tensor.key] += memory_sum(data, itemsize, [numel], [1], start, [1])
            data = data[numel * itemsize :]


def _batches(
    tensors: Sequence[LazyTensor], buffers: Iterator[Tensor]
) -> Iterator[tuple[list[Read], Tensor]]:
    """Yield the reads that put the file's next bytes into a buffer, and the part they fill."""
    buffer, used = next(buffers), 0
    reads: list[Read] = []
    for tensor in tensors:
        for chunk in chunks(tensor.shape, len(buffer) // tensor.dtype.itemsize):
            nbytes = math.prod(chunk.shape) * tensor.dtype.itemsize
            if used + nbytes > len(buffer):
                yield reads, buffer[:used]
                buffer, used, reads = next(buffers), 0, []
            out = buffer[used : used + nbytes].view(tensor.dtype).view(chunk.shape)
            reads.append(Read(tensor, out, chunk.offsets))
            used += nbytes
    if reads:
        yield reads, buffer[:used]


def _append(stream: BinaryIO, data: bytes | memoryview) -> None:
    start = stream.tell()
    stream.write(data)
    if hasattr(os, "posix_fadvise"):  # sets the disk to work now, so that fsync has little left
        with contextlib.suppress(OSError):
            os.posix_fadvise(stream.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)


def header_of(file: WeightsFile, sums: Mapping[str, int], save_id: str = BLANK_SAVE_ID) -> bytes:
    """Return all that comes before the file's data. Its length is the same for any sums and id."""
    metadata = {"format": "pt", **file.metadata, **checksum_metadata(save_id, sums)}
    fields: dict[str, object] = {"__metadata__": metadata}
    start = 0
    for tensor in _in_order(file):
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":
            shape[-1] *= 2
        span = [start, start + tensor.nbytes]
        fields[tensor.key] = {"dtype": code, "shape": shape, "data_offsets": span}
        start += tensor.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
