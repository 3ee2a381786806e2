"""Open a folder of the `torch_checkpointing` library, without importing it. No collectives.

Each rank saved each *item*, such as "model", to a file of its own, and `metadata.pkl` says which
parts of which tensors those hold. A key is the item's name, a dot, and the path within the item.
"""

import itertools
import json
import math
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from shardinit._torch import local_tensor
from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint, ExtraState
from shardinit.formats.dcp_metadata import parse_metadata
from shardinit.formats.index import open_listed
from shardinit.formats.limits import SPARE_VALUES, check_shape
from shardinit.formats.pickle_reader import Pickled
from shardinit.formats.safetensors_reader import read_safetensors
from shardinit.layout import Chunk, Split, in_order_applied, runs_held
from shardinit.model import is_extra_state
from shardinit.sources import LazyTensor, unreadable
from shardinit.storage import (
    AnyPath,
    File,
    Index,
    InFiles,
    InOneFile,
    Parts,
    Position,
    Stored,
    WindowRead,
    in_files,
    open_file,
    parallel_map,
    stamp_of,
)

METADATA_NAME = "metadata.pkl"
_WRITER = "torch_checkpointing"
_VERSION = "2.0"
_PICKLE, _SAFETENSORS = "TorchSerialization", "SafetensorsSerialization"


class _Held(NamedTuple):
    """A part of a tensor that a rank saved."""

    rank: int
    part: Chunk
    local_offsets: Index  # in that rank's local tensor


@dataclass(frozen=True)
class _Entry:
    """What the metadata says of one tensor."""

    path: str  # within its item
    shape: Index
    dtype: object
    groups: list[dict[str, Any]]  # each has some ranks, and how they hold it


@dataclass(frozen=True)
class _Item:
    entries: list[_Entry]
    files: dict[int, tuple[str, str]]  # each rank's file name and format


def is_torch_checkpointing(path: AnyPath) -> bool:
    """Return whether `path` is the library's metadata. Other programs use that name too."""
    return path.name == METADATA_NAME and b"nested_path_to_" in open_file(path).read(0, 4096)


def open_torch_checkpointing(path: AnyPath) -> Checkpoint:
    """Open a folder by its `metadata.pkl`."""
    header = open_file(path)
    items = parse_metadata(header, partial(_items, header), _WRITER)
    places = [(name, rank) for name, item in items.items() for rank in item.files]

    def opened(place: tuple[str, int]) -> _RankFile:
        file_name, kind = items[place[0]].files[place[1]]
        return _RankFile(open_listed(path, file_name, open_now=False), kind)

    files = dict(zip(places, parallel_map(opened, places), strict=True))
    header.check_unchanged()
    stamp = stamp_of([header, *(each.file for each in files.values())])
    tensors, extra_state = {}, {}
    for name, item in items.items():
        by_rank = {rank: files[name, rank] for rank in item.files}
        for entry in item.entries:
            key = f"{name}.{entry.path}" if entry.path else name
            if key in tensors:
                raise CheckpointError(f"{path} has two tensors at {key!r}. Save only one of them.")
            if isinstance(entry.dtype, torch.dtype):
                location = _Sharded(key, path, entry, by_rank)
                tensors[key] = in_files(key, entry.shape, entry.dtype, location, stamp)
            else:
                message = f"{path}: this torch has no dtype for {key!r}."
                tensors[key] = unreadable(key, entry.shape, message)
        for inner, read in by_rank[min(by_rank)].extra_state().items():
            extra_state[f"{name}.{inner}"] = ExtraState(f"{name}.{inner}", read)
    within = tuple(f"{key}." for key in extra_state)
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(within)}
    return Checkpoint(tensors, is_state_dict=True, extra_state=extra_state)


def _items(file: File, saved: dict[str, Any]) -> dict[str, _Item]:
    """Return the items that have tensors."""
    if (version := saved["version"]) != _VERSION:
        raise CheckpointError(
            f"{file.name} is in format {version!s:.20} of {_WRITER}, and this release reads format "
            f"{_VERSION}. Upgrade shardinit, or load the folder with {_WRITER} and save it again."
        )
    items = {}
    for name, item in saved["metadata"].items():
        entries, files = [], {}
        for text, groups in item["nested_path_to_metadata"].items():
            data, path = (
                groups[0]["sharding_metadata"]["data"],
                ".".join(map(str, json.loads(text))),
            )
            check_shape(f"{name}.{path}", shape := tuple(data["global_shape"]))
            dtype = vars(torch).get(data["dtype"].removeprefix("torch."))
            entries.append(_Entry(path, shape, dtype, groups))
        for rank, layout in item["rank_to_layout_info"].items():
            files[int(rank)] = (
                (str(layout["file_path"]), layout["serialization_format"]["type"])
                if layout
                else (f"{name}_{rank}.pt", _PICKLE)
            )
        # A pipeline's stage, or a rank outside a mesh, may have saved no file for this item.
        groups = [group for entry in entries for group in entry.groups]
        holders = set().union(*{tuple(group["ranks"]) for group in groups})
        if holders:
            items[str(name)] = _Item(entries, {rank: files[rank] for rank in sorted(holders)})
    return items


@dataclass(eq=False)
class _RankFile:
    """What one rank saved of one item. It is parsed only when a part of it is wanted."""

    file: File
    kind: str
    _tensors: Mapping[str, LazyTensor] | None = None
    _extra_state: dict[str, Any] = field(default_factory=dict)

    def tensors(self) -> Mapping[str, LazyTensor]:
        with _PARSING[hash(self.file.name) % len(_PARSING)]:
            if self._tensors is None:
                self._tensors = self._parsed()
            return self._tensors

    def extra_state(self) -> dict[str, Any]:
        """Return a function that reads each extra state. The metadata lists only tensors."""
        self.tensors()
        return self._extra_state

    def _parsed(self) -> Mapping[str, LazyTensor]:
        if self.kind == _SAFETENSORS:
            return read_safetensors(self.file).tensors
        from torch.distributed.tensor import DTensor  # the import lets the unpickler accept it

        pickled, tensors = Pickled(self.file), {}
        for key, value in pickled.entries():
            if isinstance(value, torch.Tensor):
                local = local_tensor(value) if isinstance(value, DTensor) else value
                tensors[key] = pickled.lazy_tensor(key, local)
            elif is_extra_state(key):
                self._extra_state[key] = partial(pickled.read, value, key)
        return tensors


# Many workers want the same file at once. A lock in each file would stop it from being pickled.
_PARSING = [threading.Lock() for _ in range(64)]


@dataclass(eq=False, slots=True)
class _Part(InOneFile):
    """The location of a part of one rank's local tensor."""

    entry: _Entry
    held: _Held
    data: _RankFile
    _stored: Stored | None = None

    @property
    def position(self) -> Position:
        return self.data.file.name, self._stored.start if self._stored else 0

    @property
    def is_located(self) -> bool:
        return self._stored is not None

    def located(self) -> Stored:
        if self._stored is None:
            found, at = self.data.tensors().get(self.entry.path), self.held.local_offsets
            ends = [start + size for start, size in zip(at, self.held.part.shape, strict=True)]
            if not (
                found
                and isinstance(found.location, InOneFile)
                and (found.dtype, len(found.shape)) == (self.entry.dtype, len(ends))
                and all(end <= size for end, size in zip(ends, found.shape, strict=True))
            ):
                self.data.file.check_unchanged()
                raise CheckpointError(
                    f"{self.data.file.name} does not hold the part of {self.entry.path!r} that the "
                    "metadata says, as a plain tensor. Copy the folder again, all from one save."
                )
            local = found.location.located()
            skipped = Chunk(at, self.held.part.shape).start(local.strides) * local.dtype.itemsize
            self._stored = Stored(local.file, local.start + skipped, local.strides, local.dtype)
        return self._stored


@dataclass(eq=False)
class _Sharded(InFiles):
    """The location of a whole tensor. Its parts are worked out only when it is read."""

    key: str
    metadata: AnyPath
    entry: _Entry
    files: Mapping[int, _RankFile]
    _parts: Parts | None = None

    @property
    def position(self) -> Position:
        return str(self.metadata), 0

    def windows(self, out: torch.Tensor, offsets: Index) -> list[WindowRead]:
        if self._parts is None:
            locations: dict[Chunk, InOneFile] = {}
            try:
                for held in sorted(
                    each for group in self.entry.groups for each in self._held(group)
                ):
                    if held.part not in locations:  # of replicas, the first rank's counts
                        locations[held.part] = _Part(self.entry, held, self.files[held.rank])
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise CheckpointError(
                    f"{self.metadata} does not say where the parts of {self.key!r} are "
                    f"({type(error).__name__}: {error}). Copy it again."
                ) from error
            self._parts = Parts(self.key, str(self.metadata.parent), locations)
        return self._parts.windows(out, offsets)

    def _held(self, group: dict[str, Any]) -> Iterator[_Held]:
        kind, data = group["sharding_metadata"]["type"], group["sharding_metadata"]["data"]
        if tuple(data["global_shape"]) != self.entry.shape:
            raise ValueError("the ranks differ on its shape")
        for rank, *numbers in _KINDS[kind](data, group["ranks"]):
            offsets, shape, local_offsets = map(tuple, numbers)
            for each in (offsets, shape, local_offsets):
                check_shape(self.key, each)
                if len(each) != len(self.entry.shape):
                    raise ValueError("a part has other dims than the whole")
            yield _Held(rank, Chunk(offsets, shape), local_offsets)


def _listed_parts(data: dict[str, Any], ranks: Index) -> Iterator[tuple[Any, ...]]:
    """Yield the rank, offsets, shape and local offsets of the parts that a plain tensor lists."""
    for part in zip(
        data["global_offsets"], data["local_sizes"], data["local_offsets"], strict=True
    ):
        yield min(ranks), *part


def _dtensor_parts(data: dict[str, Any], ranks: Index) -> Iterator[tuple[Any, ...]]:
    """Yield the same for a `DTensor`, from its mesh and its placements."""
    shape, sizes = data["global_shape"], data["mesh_spec"]["mesh_shape"]
    mesh, holders = data["mesh_spec"]["mesh_data"], set(ranks)
    stripes = math.prod(placement.get("split_factor", 1) for placement in data["placements"])
    check_shape("its mesh", sizes)
    if math.prod(sizes) != len(mesh) or not 0 < stripes <= SPARE_VALUES:
        raise ValueError("its mesh or its placements are impossible")
    for rank, coordinate in zip(mesh, itertools.product(*map(range, sizes)), strict=True):
        splits: list[list[Split]] = [[] for _ in shape]
        for placement, size, index in zip(data["placements"], sizes, coordinate, strict=True):
            if placement["type"] != "Replicate":
                splits[placement["dim"]].append(
                    Split(size, index, placement.get("split_factor", 1))
                )
        placed = []
        for size, cuts in zip(shape, splits, strict=True):
            runs = runs_held(size, in_order_applied(cuts))
            starts = itertools.accumulate(map(len, runs), initial=0)
            placed.append(
                [(run.start, len(run), at) for run, at in zip(runs, starts, strict=False)]
            )
        for dims in itertools.product(*placed) if rank in holders else ():
            yield rank, *([dim[number] for dim in dims] for number in range(3))


_KINDS = {"DTensorShardingMetadata": _dtensor_parts, "default_tensor_v1": _listed_parts}
