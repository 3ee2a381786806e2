"""Read windows of tensors in safetensors files."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardinit.checkpoint.saved import Checkpoint, Saved, brief, file_inside
from shardinit.checkpoint.tiles import Index, copy_, shifted, tiles
from shardinit.errors import CheckpointError

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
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
_SAMPLES, _SAMPLE_BYTES = 8, 256


def open_files(paths: Sequence[Path], homes: Mapping[str, Path] | None = None) -> Checkpoint:
    """Read the headers of `paths`. `homes` says which file counts for a key, if several have it."""
    homes = homes or {}
    tensors: dict[str, Saved] = {}
    found_in: dict[str, Path] = {}
    for path in paths:
        for saved in _header(path):
            if homes.get(saved.key, path) != path:
                continue
            if found_in.setdefault(saved.key, path) != path:
                raise CheckpointError(
                    f"{found_in[saved.key]} and {path} both hold {saved.key!r}. "
                    "Pass the one file to load, or an index."
                )
            tensors[saved.key] = saved
    return Checkpoint(tensors, _stamp(paths), is_state_dict=False)


def open_index(index: Path) -> Checkpoint:
    """Read the headers of the files that `index` lists."""
    names = weight_map(index)
    paths = {name: file_inside(index, name) for name in sorted(set(names.values()))}
    checkpoint = open_files(list(paths.values()), {key: paths[n] for key, n in names.items()})
    if absent := [f"{key} ({n})" for key, n in names.items() if key not in checkpoint.tensors]:
        raise CheckpointError(
            f"{index} lists tensors that their files do not hold: {brief(absent)}. "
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


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt", device="cpu") as file:
            yield file
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated, or is not a safetensors file ({error}). "
            "Copy or download it again; in a git clone, run `git lfs pull`."
        ) from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error


def _header(path: Path) -> list[Saved]:
    with _opened(path) as file:
        return [_entry(file, path, key) for key in file.keys()]  # noqa: SIM118 (not a dict)


def _entry(file: Any, path: Path, key: str) -> Saved:
    entry = file.get_slice(key)
    code, shape = entry.get_dtype(), list(entry.get_shape())
    if code not in DTYPES:
        raise CheckpointError(f"{path}: torch has no dtype for {key!r}, which is {code}.")
    if code == "F4":
        shape[-1] //= 2
    return Saved(key, tuple(shape), DTYPES[code], partial(_read_, path))


def _read_(path: Path, saved: Saved, out: Tensor, offsets: Index) -> None:
    limit = _SLICE_BYTES // max(saved.dtype.itemsize, out.dtype.itemsize)
    for tile in tiles(out.shape, saved.shape, limit):
        # Pages stay resident for as long as the file is mapped, so each slice maps it anew.
        with _opened(path) as file:
            if _entry(file, path, saved.key) != saved:
                raise CheckpointError(f"{path} changed while it was being loaded.")
            copy_(out[tile], _mapped(file, saved, shifted(tile, offsets)))


def _mapped(file: Any, saved: Saved, box: tuple[slice, ...]) -> Tensor:
    is_sliceable = box and saved.dtype != DTYPES["F4"]
    values: Tensor = (file.get_slice if is_sliceable else file.get_tensor)(saved.key)[box]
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
