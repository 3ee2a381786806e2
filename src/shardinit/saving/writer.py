"""Stream tensors to a folder of safetensors files.

The safetensors library wants a whole file's tensors in memory, so the format is written here: the
header's length as 8 little-endian bytes, the header in JSON, and the data in row-major order.
"""

import contextlib
import itertools
import json
import math
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.formats import DTYPES, FORMAT_KEY, FORMAT_VERSION, weight_map
from shardinit.layout import chunks
from shardinit.messages import listed
from shardinit.saving.libraries import Folder
from shardinit.sources import LazyTensor, Progress, Read, Reader, no_progress
from shardinit.storage import open_privately, publish, staged, staging_in, writing

MAX_FILE_BYTES = 5 * 10**9
_CHUNK_BYTES = 64 * 2**20
_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class WeightsFile:
    name: str
    tensors: Sequence[LazyTensor]
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Contents:
    """The files of a folder, by their paths in it."""

    texts: dict[str, str] = field(default_factory=dict)
    files: list[WeightsFile] = field(default_factory=list)
    indexes: dict[str, str] = field(default_factory=dict)
    stems: dict[str, str] = field(default_factory=dict)  # of the weights' files and indexes

    @property
    def names(self) -> list[str]:
        """What a loader looks for comes last."""
        return [*self.texts, *(file.name for file in self.files), *self.indexes]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for file in self.files for tensor in file.tensors)


def write_folder(
    folder: Path,
    tensors: Sequence[LazyTensor],
    *,
    texts: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    force: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    advance: Callable[[int], object] = lambda nbytes: None,
) -> list[str]:
    """Write an export: `tensors`, their index, and `texts` by file name. Return the files' names.

    `metadata` goes into the index and each file. Holds two chunks in memory. Nothing in `folder`
    changes until all is on the disk, and the index appears last.
    """
    metadata = {FORMAT_KEY: FORMAT_VERSION, **(metadata or {})}
    wanted = Folder(tensors, texts or {}, metadata=metadata)
    contents = contents_of([wanted], max_file_bytes, always_indexed=True)
    with staging_in(folder, contents.nbytes, force=force) as staging:
        write_weights(staging, contents.files, _CHUNK_BYTES, advance)
        finish_folder(staging, contents)
    return contents.names


def contents_of(
    folders: Iterable[Folder], max_file_bytes: int, *, always_indexed: bool = False
) -> Contents:
    """Divide the tensors among files, and name those as Hugging Face's libraries do."""
    contents = Contents()
    for folder in folders:
        if odd := [f"{t.key} ({t.dtype})" for t in folder.tensors if t.dtype not in _CODES]:
            raise CheckpointError(f"safetensors cannot store the dtypes of {listed(odd)}.")
        groups = _split(folder.tensors, math.inf if folder.is_adapter else max_file_bytes)
        stem = posixpath.join(folder.subfolder, folder.stem)
        index, single = f"{stem}.safetensors.index.json", f"{stem}.safetensors"
        is_indexed = always_indexed or len(groups) > 1
        files = []
        for number, group in enumerate(groups, start=1):
            name = f"{stem}-{number:05}-of-{len(groups):05}.safetensors" if is_indexed else single
            files.append(WeightsFile(name, group, folder.metadata))
        if is_indexed:
            contents.indexes[index] = _index(files, folder.metadata)
        contents.files.extend(files)
        for name, text in folder.texts.items():
            contents.texts[posixpath.join(folder.subfolder, name)] = text
        contents.stems.update(dict.fromkeys([index, *(file.name for file in files)], stem))
    return contents


def write_weights(
    staging: Path,
    files: Iterable[WeightsFile],
    chunk_bytes: int,
    progress: Progress = no_progress,
) -> None:
    """Stage `files`. One buffer of `chunk_bytes` is filled while the other is written."""
    buffers = [torch.empty(chunk_bytes, dtype=torch.uint8, device="cpu") for _ in range(2)]
    for file in files:
        tensors = sorted(file.tensors, key=lambda t: -t.dtype.itemsize)  # keeps each one aligned
        with (
            _created(staging, file.name) as stream,
            ThreadPoolExecutor(1) as disk,
            Reader() as reader,
        ):
            written = disk.submit(_append, stream, _header(tensors, file.metadata))
            for reads, filled in _batches(tensors, itertools.cycle(buffers)):
                reader.read_many(reads, progress)
                written.result()
                written = disk.submit(_append, stream, raw_bytes(filled))
            written.result()


def finish_folder(staging: Path, contents: Contents) -> None:
    """Add the small files to the staged weights, and move all into place."""
    for name, text in (contents.texts | contents.indexes).items():
        with _created(staging, name) as stream:
            stream.write(text.encode())
    with writing(staging.parent):
        old = {stem: _weights_in(staging.parent, stem) for stem in set(contents.stems.values())}
    publish(staging, contents.names, {name: old[stem] for name, stem in contents.stems.items()})


def _weights_in(folder: Path, stem: str) -> list[str]:
    """The files of the model that is saved under `stem`, with what a loader looks for first."""
    subfolder, stem = posixpath.split(stem)
    place, index, single = (
        folder / subfolder,
        f"{stem}.safetensors.index.json",
        f"{stem}.safetensors",
    )
    present = (
        {path.name for path in place.iterdir() if not path.is_dir()} if place.is_dir() else set()
    )
    numbered = re.compile(rf"{re.escape(stem)}-\d{{5,}}-of-\d{{5,}}\.safetensors")
    shards = set(filter(numbered.fullmatch, present))
    if index in present:
        with contextlib.suppress(CheckpointError, FileNotFoundError):  # a broken one names nothing
            named = set(weight_map(place / index).values())
            if single in named or single not in present:  # else it is left from an earlier model
                shards |= {name for name in named if name.endswith(".safetensors")}
    names = dict.fromkeys([index, single, *sorted(shards)])
    return [posixpath.join(subfolder, name) for name in names if name in present]


def _split(tensors: Sequence[LazyTensor], max_file_bytes: float) -> list[list[LazyTensor]]:
    groups: list[list[LazyTensor]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.nbytes > max_file_bytes:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    return groups


def _batches(
    tensors: Sequence[LazyTensor], buffers: Iterator[Tensor]
) -> Iterator[tuple[list[Read], Tensor]]:
    """The reads that fill each buffer with the file's next bytes, and the part that they fill."""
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


@contextlib.contextmanager
def _created(staging: Path, name: str) -> Iterator[BinaryIO]:
    with (
        writing(staging.parent),
        open(staged(staging, name), "xb", opener=open_privately) as stream,
    ):
        yield stream
        stream.flush()
        os.fsync(stream.fileno())  # some file systems report a full disk only now


def _append(stream: BinaryIO, data: bytes | memoryview) -> None:
    start = stream.tell()
    stream.write(data)
    if hasattr(os, "posix_fadvise"):  # sets the disk to work now, so that fsync has little left
        with contextlib.suppress(OSError):
            os.posix_fadvise(stream.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)


def _index(files: Sequence[WeightsFile], metadata: Mapping[str, str]) -> str:
    total = sum(tensor.nbytes for file in files for tensor in file.tensors)
    homes = {t.key: posixpath.basename(file.name) for file in files for t in file.tensors}
    return json.dumps(
        {"metadata": {"total_size": total, **metadata}, "weight_map": homes}, indent=2
    )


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
