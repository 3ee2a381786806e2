"""Read windows of tensors in safetensors files."""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardinit.checkpoint.saved import Checkpoint, Index, Saved, file_inside, in_memory
from shardinit.dtypes import copy_
from shardinit.errors import CheckpointError
from shardinit.layout import chunks
from shardinit.messages import listed

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
FORMAT_KEY, FORMAT_VERSION = "shardinit_format", "1"  # of exports; docs/cli.md specifies it
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,  # the header counts values, torch counts pairs
}
_SLICE_BYTES = 16 * 2**20
_READ_AHEAD_BYTES = 256 * 2**10
_SAMPLES, _SAMPLE_BYTES = 8, 256

_Opener = Callable[[Path], Any]


def open_files(paths: Sequence[Path], homes: Mapping[str, Path] | None = None) -> Checkpoint:
    """Read the headers of `paths`. `homes` says which file counts for a key, if several have it."""
    homes = homes or {}
    tensors: dict[str, Saved] = {}
    found_in: dict[str, Path] = {}
    kept_open = lru_cache(maxsize=2)(partial(_open, backend="pread"))  # a layer may span two files
    stamp = _stamp(paths)
    for path in paths:
        for saved in _header(path, kept_open, stamp):
            if homes.get(saved.key, path) != path:
                continue
            if found_in.setdefault(saved.key, path) != path:
                raise CheckpointError(
                    f"{found_in[saved.key]} and {path} both hold {saved.key!r}. "
                    "Pass the one file to load, or an index."
                )
            tensors[saved.key] = saved
    return Checkpoint(tensors, is_state_dict=False)


def open_index(index: Path) -> Checkpoint:
    """Read the headers of the files that `index` lists."""
    names = weight_map(index)
    paths = {name: file_inside(index, name) for name in sorted(set(names.values()))}
    checkpoint = open_files(list(paths.values()), {key: paths[n] for key, n in names.items()})
    if absent := [f"{key} ({n})" for key, n in names.items() if key not in checkpoint.tensors]:
        raise CheckpointError(
            f"{index} lists tensors that their files do not hold: {listed(absent)}. "
            "The index and the files come from different checkpoints."
        )
    return checkpoint


def weight_map(index: Path) -> dict[str, str]:
    """The file name of each key in `index`."""
    try:
        content = json.loads(index.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{index} is not valid JSON: {error}.") from error
    names = content.get("weight_map") if isinstance(content, dict) else None
    if not (names and isinstance(names, dict) and all(isinstance(n, str) for n in names.values())):
        raise CheckpointError(
            f'{index} is not a safetensors index: it needs a "weight_map" from keys to file names.'
        )
    return names


def _open(path: Path, backend: str) -> Any:
    from safetensors import safe_open

    return safe_open(path, framework="pt", device="cpu", backend=backend)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated, or is not a safetensors file ({error}). "
            "Copy or download it again; in a git clone, run `git lfs pull`."
        ) from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error


def _header(path: Path, kept_open: _Opener, stamp: bytes) -> list[Saved]:
    with _reading(path), _open(path, "pread") as file:
        if (version := (file.metadata() or {}).get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} is an export in format {version}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade shardinit."
            )
        reader = partial(_read_, path, kept_open)
        return [Saved(key, *_entry(file, path, key), reader, stamp) for key in file.keys()]  # noqa: SIM118 (not a dict)


def _entry(file: Any, path: Path, key: str) -> tuple[Index, torch.dtype]:
    entry = file.get_slice(key)
    code, shape = entry.get_dtype(), list(entry.get_shape())
    if code not in DTYPES:
        raise CheckpointError(f"{path}: torch has no dtype for {key!r}, which is {code}.")
    if code == "F4":
        shape[-1] //= 2
    return tuple(shape), DTYPES[code]


def _read_(path: Path, kept_open: _Opener, saved: Saved, out: Tensor, offsets: Index) -> None:
    limit = _SLICE_BYTES // max(saved.dtype.itemsize, out.dtype.itemsize)
    with _reading(path):
        if _is_read_whole(saved, out, limit):
            # Opening parses the header, which takes longer than this read where a file holds
            # thousands of experts. pread maps nothing, but reads only whole tensors.
            whole = _unchanged(kept_open(path), path, saved).get_tensor(saved.key)
            in_memory(saved.key, whole).read_(out, offsets)
            return
        for chunk in chunks(out.shape, limit, within=saved.shape):
            # Pages stay resident for as long as the file is mapped, so each slice maps it anew.
            with _open(path, "mmap") as file:
                index = chunk.shifted(offsets).slices
                copy_(out[chunk.slices], _mapped(_unchanged(file, path, saved), saved, index))


def _is_read_whole(saved: Saved, out: Tensor, limit: int) -> bool:
    """If all of it is wanted, or if mapping any slice would bring in as much."""
    count = math.prod(saved.shape)
    is_wanted = out.shape == saved.shape or count * saved.dtype.itemsize <= _READ_AHEAD_BYTES
    return is_wanted and count <= limit and saved.dtype != DTYPES["F4"]  # pread fails on F4


def _unchanged(file: Any, path: Path, saved: Saved) -> Any:
    if _entry(file, path, saved.key) != (saved.shape, saved.dtype):
        raise CheckpointError(f"{path} changed while it was being loaded.")
    return file


def _mapped(file: Any, saved: Saved, index: tuple[slice, ...]) -> Tensor:
    is_sliceable = saved.dtype != DTYPES["F4"]
    values: Tensor = (file.get_slice if is_sliceable else file.get_tensor)(saved.key)[index]
    return values


def _stamp(paths: Sequence[Path]) -> bytes:
    stamp = hashlib.blake2b(digest_size=16)
    for path in paths:
        last = max(0, path.stat().st_size - _SAMPLE_BYTES)
        with path.open("rb", buffering=0) as file:
            for sample in range(1, _SAMPLES + 1):
                file.seek(last * sample // _SAMPLES)
                stamp.update(file.read(_SAMPLE_BYTES))
    return stamp.digest()
