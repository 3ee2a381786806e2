"""Stream tensors to a folder of safetensors files.

The safetensors library wants a whole file's tensors in memory, so the format is written here: the
header's length as 8 little-endian bytes, the header in JSON, and the data in row-major order.
"""

import contextlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from shardinit.checkpoint.safetensors_reader import (
    DTYPES,
    FORMAT_KEY,
    FORMAT_VERSION,
    INDEX_NAME,
    SINGLE_NAME,
)
from shardinit.checkpoint.saved import Saved
from shardinit.dtypes import raw_bytes
from shardinit.errors import CheckpointError
from shardinit.layout import chunks
from shardinit.messages import listed

MAX_FILE_BYTES = 5 * 10**9
_CHUNK_BYTES = 64 * 2**20
_STAGING_PREFIX = ".shardinit-partial-"
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def check_destination(folder: Path, *, force: bool) -> None:
    """Raise unless `folder` is new or empty, or may be overwritten."""
    if folder.exists() and not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Name a folder.")
    if folder.exists() and not force:
        names = sorted(p.name for p in folder.iterdir() if not p.name.startswith(_STAGING_PREFIX))
        if names:
            raise CheckpointError(
                f"{folder} is not empty ({listed(names)}). Pass --force to overwrite its weights."
            )


def write_folder(
    folder: Path,
    tensors: Sequence[Saved],
    *,
    texts: Mapping[str, str] | None = None,
    metadata: Mapping[str, str] | None = None,
    force: bool = False,
    max_file_bytes: int = MAX_FILE_BYTES,
    advance: Callable[[int], object] = lambda nbytes: None,
) -> list[str]:
    """Write `tensors`, their index, and `texts` by file name. Return the names of the files.

    `metadata` goes into the index and each file. Holds one chunk in memory. Nothing in `folder`
    changes until all is on the disk, and the index appears last.
    """
    if odd := [
        f"{tensor.key} ({tensor.dtype})" for tensor in tensors if tensor.dtype not in _CODES
    ]:
        raise CheckpointError(f"safetensors cannot store the dtypes of {listed(odd)}.")
    files = _split(tensors, max_file_bytes)
    total = sum(tensor.nbytes for tensor in tensors)
    metadata = {FORMAT_KEY: FORMAT_VERSION, **(metadata or {})}
    index = {
        "metadata": {"total_size": total, **metadata},
        "weight_map": {tensor.key: name for name, group in files.items() for tensor in group},
    }
    contents: dict[str, Iterable[bytes | memoryview]] = {
        **{name: [text.encode()] for name, text in (texts or {}).items()},
        **{name: _file_blocks(group, metadata, advance) for name, group in files.items()},
        INDEX_NAME: [json.dumps(index, indent=2).encode()],
    }
    try:
        check_destination(folder, force=force)
        with _staging(folder, total) as staging:
            for name, blocks in contents.items():
                _write(staging / f"{name}.partial", blocks)
            _remove_weights(folder)
            for name in contents:
                (staging / f"{name}.partial").replace(folder / name)
    except OSError as error:
        raise CheckpointError(f"Cannot write {folder}: {error}.") from error
    return list(contents)


def _split(tensors: Sequence[Saved], max_file_bytes: int) -> dict[str, list[Saved]]:
    groups: list[list[Saved]] = [[]]
    size = 0
    for tensor in tensors:
        if groups[-1] and size + tensor.nbytes > max_file_bytes:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += tensor.nbytes
    return {
        f"model-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, start=1)
    }


@contextlib.contextmanager
def _staging(folder: Path, nbytes: int) -> Iterator[Path]:
    """A hidden folder inside `folder`, so on its file system even if `folder` is a mount point."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    for leftover in folder.glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(leftover)
    try:
        if (free := shutil.disk_usage(folder).free) < nbytes:
            raise CheckpointError(
                f"The weights take {nbytes:,} bytes, but {folder} has only {free:,} free."
            )
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=folder) as staging:
            yield Path(staging)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def _remove_weights(folder: Path) -> None:
    """The index goes first, and every old file before a new one comes, so none can mix."""
    for pattern in (INDEX_NAME, SINGLE_NAME, "model-*-of-*.safetensors"):
        for path in folder.glob(pattern):
            path.unlink()


def _write(path: Path, blocks: Iterable[bytes | memoryview]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())  # some file systems report a full disk only now


def _file_blocks(
    tensors: Sequence[Saved], metadata: Mapping[str, str], advance: Callable[[int], object]
) -> Iterator[bytes | memoryview]:
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)  # keeps each one aligned
    yield _header(tensors, metadata)
    buffer = torch.empty(_CHUNK_BYTES, dtype=torch.uint8, device="cpu")
    for tensor in tensors:
        shape, elements = tensor.shape, buffer.view(tensor.dtype)
        for chunk in chunks(shape, len(elements)):
            out = elements[: math.prod(chunk.shape)].view(chunk.shape)
            tensor.read_(out, chunk.offsets)
            yield raw_bytes(out)
            advance(out.nbytes)


def _header(tensors: Sequence[Saved], metadata: Mapping[str, str]) -> bytes:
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
