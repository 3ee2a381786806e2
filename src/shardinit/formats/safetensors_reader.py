"""Parse the header of a safetensors file.

The format's library does not tell where a tensor lies, and gives a window only by mapping the file.
"""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint
from shardinit.formats.limits import check_shape, read_json
from shardinit.formats.save_ids import with_checksums
from shardinit.layout import Chunk, StridedRegion
from shardinit.sources import LazyTensor, unreadable
from shardinit.storage import File, Index, InOneFile, Parts, Stored, in_files

INDEX_NAME = "model.safetensors.index.json"
SINGLE_NAME = "model.safetensors"
STATE_DICT_METADATA = {"shardinit_layout": "state_dict"}  # the keys and shapes are a model's own
FORMAT_KEY, FORMAT_VERSION = (
    "shardinit_format",
    "1",
)  # of exports: see docs/reference/cli.md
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
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_ENTRY_VALUES = 12  # in the JSON of a tensor with six dims
_OFFSETS_KEY = "DCP_SHARDING_INFO"  # torch's writers note there where each part belongs


def read_safetensors(file: File, start: int = 0, head: bytearray | None = None) -> Checkpoint:
    """Parse the header at byte `start`. Pass its first bytes as `head` if they were read."""
    head = head or file.read(start, file.page)
    length = int.from_bytes(head[:8], "little")
    data = start + 8 + length
    try:
        if length > _MAX_HEADER_BYTES or data > file.size:
            raise ValueError("it has no complete header")
        header = read_json(file, start + 8, length, head[8:], b'"data_offsets"', _ENTRY_VALUES)
        metadata = header.pop("__metadata__", None) or {}
        _check_version(file, metadata)
        tensors = {key: _tensor(file, data, key, entry) for key, entry in header.items()}
        end = data + _data_length(entry["data_offsets"] for entry in header.values())
        if end < file.size:
            raise ValueError(f"{file.size - end:,} bytes follow its last tensor")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"{file.name} is truncated, or is not a safetensors file ({error}). "
            "Copy or download it again; in a git clone, run `git lfs pull`."
        ) from error
    if end > file.size:
        raise file.truncated(end)
    is_state_dict = STATE_DICT_METADATA.items() <= metadata.items()
    return Checkpoint(
        with_checksums(tensors, metadata, file.name), is_state_dict=is_state_dict, metadata=metadata
    )


def part_offsets(checkpoint: Checkpoint) -> dict[str, Index]:
    """Return the global offsets of the parts in a file that one rank wrote through torch."""
    try:
        noted = json.loads(checkpoint.metadata.get(_OFFSETS_KEY, "{}"))
        offsets = {key: tuple(entry["saved_offsets"]) for key, entry in noted.items()}
        for key, at in offsets.items():
            check_shape(key, at)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"A file's {_OFFSETS_KEY} is damaged. Save it again.") from error
    return offsets


def joined(files: Iterable[Checkpoint], folder: str, stamp: bytes) -> Checkpoint:
    """Join the parts that the ranks of torch's `HuggingFaceStorageWriter` wrote to `files`."""
    parts: dict[str, dict[Chunk, LazyTensor]] = {}
    for file in files:
        offsets = part_offsets(file)
        for key, tensor in file.tensors.items():
            part = Chunk(offsets.get(key, (0,) * len(tensor.shape)), tensor.shape)
            if parts.setdefault(key, {}).setdefault(part, tensor) is not tensor and tensor.nbytes:
                raise _two_saves(folder, key)
    tensors = {key: _whole(key, found, folder, stamp) for key, found in parts.items()}
    return Checkpoint(tensors, is_state_dict=True)


def _whole(key: str, parts: Mapping[Chunk, LazyTensor], folder: str, stamp: bytes) -> LazyTensor:
    locations: dict[Chunk, InOneFile] = {}
    first = next(iter(parts.values()))
    for part, tensor in parts.items():
        if not isinstance(tensor.location, Stored):
            return tensor  # torch has no dtype for it
        if tensor.dtype != first.dtype or {*map(len, part)} != {len(first.shape)}:
            raise _two_saves(folder, key)
        locations[part] = tensor.location
    shape = tuple(max(p.slices[dim].stop for p in parts) for dim in range(len(first.shape)))
    return in_files(key, shape, first.dtype, Parts(key, folder, locations), stamp)


def _two_saves(folder: str, key: str) -> CheckpointError:
    return CheckpointError(
        f"{folder} holds parts of {key!r} from two saves. Keep the files of only one in it."
    )


def _check_version(file: File, metadata: Mapping[str, str]) -> None:
    if (version := metadata.get(FORMAT_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        raise CheckpointError(
            f"{file.name} is an export in format {version}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade shardinit."
        )


def _tensor(file: File, data: int, key: str, entry: dict[str, Any]) -> LazyTensor:
    code, shape, (first, last) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
    check_shape(key, shape)
    if type(first) is not int or type(last) is not int or not 0 <= first <= last < 2**63:
        raise ValueError(f"{key!r} has a size that is no count")
    if code not in DTYPES or (code == "F4" and (not shape or shape[-1] % 2)):
        return unreadable(key, shape, f"{file.name}: torch has no dtype for {key!r} ({code}).")
    if code == "F4":
        shape = (*shape[:-1], shape[-1] // 2)
    dtype = DTYPES[code]
    if math.prod(shape) * dtype.itemsize != last - first:
        raise ValueError(f"the bytes of {key!r} do not match its shape")
    _, shape, strides = StridedRegion.contiguous(shape)  # which equal tensors then share
    stored = Stored(file, data + first, strides, dtype)
    return in_files(key, shape, dtype, stored, file.stamp)


def _data_length(ranges: Iterable[list[int]]) -> int:
    end = 0
    for first, last in sorted(ranges):
        if first != end:
            raise ValueError("its tensors overlap, or leave a gap")
        end = last
    return end
