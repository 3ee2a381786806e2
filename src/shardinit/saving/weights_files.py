"""Stream lazy tensors to safetensors files, a chunk at a time.

The safetensors library wants a whole file's tensors in memory, so the format is written here: the
header's length as 8 little-endian bytes, the header in JSON, and the data in row-major order.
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
from shardinit.formats import DTYPES
from shardinit.layout import chunks
from shardinit.messages import listed
from shardinit.sources import LazyTensor, Progress, Read, Reader
from shardinit.storage import create_staged

_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class WeightsFile:
    """One safetensors file. `name` is its path in the folder."""

    name: str
    tensors: Sequence[LazyTensor]
    metadata: Mapping[str, str]


def check_dtypes(tensors: Iterable[LazyTensor]) -> None:
    if odd := [f"{t.key} ({t.dtype})" for t in tensors if t.dtype not in _CODES]:
        raise CheckpointError(f"safetensors cannot store the dtypes of {listed(odd)}.")


def write_weights(
    staging: Path, files: Iterable[WeightsFile], chunk_bytes: int, progress: Progress
) -> None:
    """Stage `files`. One buffer of `chunk_bytes` is filled while the other is written."""
    buffers = [torch.empty(chunk_bytes, dtype=torch.uint8, device="cpu") for _ in range(2)]
    for file in files:
        tensors = sorted(file.tensors, key=lambda t: -t.dtype.itemsize)  # keeps each one aligned
        with (
            create_staged(staging, file.name) as stream,
            ThreadPoolExecutor(1) as disk,
            Reader() as reader,
        ):
            written = disk.submit(_append, stream, _header(tensors, file.metadata))
            for reads, filled in _batches(tensors, itertools.cycle(buffers)):
                reader.read_many(reads, progress)
                written.result()
                written = disk.submit(_append, stream, raw_bytes(filled))
            written.result()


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


def _header(tensors: Sequence[LazyTensor], metadata: Mapping[str, str]) -> bytes:
    fields: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    start = 0
    for tensor in tensors:
        code, shape = _CODES[tensor.dtype], list(tensor.shape)
        if code == "F4":
            shape[-1] *= 2
        span = [start, start + tensor.nbytes]
        fields[tensor.key] = {"dtype": code, "shape": shape, "data_offsets": span}
        start += tensor.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
