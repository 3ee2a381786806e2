"""Open a `torch.distributed.checkpoint` folder. No collectives."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint, ExtraState
from shardinit.formats.dcp_metadata import Item, Metadata, TensorEntry, read_metadata
from shardinit.formats.index import open_listed
from shardinit.formats.pickle_reader import Pickled, is_pickle
from shardinit.formats.safetensors_reader import part_offsets, read_safetensors
from shardinit.layout import Chunk
from shardinit.model import is_extra_state
from shardinit.sources import LazyTensor, Read, Reader, computed, unreadable
from shardinit.storage import (
    AnyPath,
    File,
    Index,
    InOneFile,
    Parts,
    Position,
    Stored,
    in_files,
    open_file,
    parallel_map,
    stamp_of,
)

_Path = Sequence[str | int]


def open_dcp(paths: Sequence[AnyPath]) -> Checkpoint:
    """Open a folder by its `.metadata`, or by each rank's if they saved without collectives."""
    folder = str(paths[0].parent)
    headers = parallel_map(open_file, paths)
    metadata = _merged(parallel_map(read_metadata, headers), folder)
    files = _data_files(paths[0], metadata)
    # A save overwrites the data first, so what the metadata says now is true of those files.
    parallel_map(lambda file: file.check_unchanged(), headers)
    stamp = stamp_of([*headers, *(data.file for data in files.values())])
    tensors = {
        key: _tensor(key, entry, files, folder, stamp) for key, entry in metadata.tensors.items()
    }

    leaves: dict[str, list[tuple[_Path, Callable[[], object]]]] = {}
    for key in [*metadata.tensors, *metadata.objects]:
        owner, rest = _split_at_extra_state(metadata.paths.get(key) or key.split("."))
        if owner is not None and key in metadata.objects:
            item = metadata.objects[key]
            read = partial(_read_object, files[item.file_name].file, item, key)
            leaves.setdefault(owner, []).append((rest, read))
        elif owner is not None and rest:
            leaves.setdefault(owner, []).append((rest, tensors.pop(key).read))
    extra_state = {key: ExtraState(key, partial(_nested, found)) for key, found in leaves.items()}
    return Checkpoint(tensors, is_state_dict=True, extra_state=extra_state)


@dataclass(eq=False)
class _DataFile:
    """A `.distcp` file. Its headers are parsed only when a part of it is wanted."""

    file: File
    _safetensors: tuple[Mapping[str, LazyTensor], Mapping[str, Index]] | None = None

    def part(self, key: str, chunk: Chunk, item: Item) -> LazyTensor | None:
        """Find one part. A data file is many files of `torch.save`, or one of safetensors."""
        if self._safetensors is None:
            if is_pickle(self.file.read(item.start, 9)):
                pickled = Pickled(self.file, item.start, item.length)
                is_tensor = isinstance(pickled.content, Tensor)
                return pickled.lazy_tensor(key, pickled.content) if is_tensor else None
            found = read_safetensors(self.file, item.start)
            self._safetensors = found.tensors, part_offsets(found)
        tensors, offsets = self._safetensors
        return tensors.get(key) if offsets.get(key) == chunk.offsets else None


@dataclass(eq=False, slots=True)
class _Part(InOneFile):
    """The location of what one rank saved of a tensor."""

    key: str
    chunk: Chunk
    item: Item
    data: _DataFile
    _stored: Stored | None = field(default=None, repr=False)

    @property
    def position(self) -> Position:
        return self.data.file.name, self.item.start

    @property
    def is_located(self) -> bool:
        return self._stored is not None

    def located(self) -> Stored:
        if self._stored is None:
            found = self.data.part(self.key, self.chunk, self.item)
            if not (
                found and found.shape == self.chunk.shape and isinstance(found.location, InOneFile)
            ):
                self.data.file.check_unchanged()
                raise CheckpointError(
                    f"{self.data.file.name} does not hold the part of {self.key!r} that the "
                    "metadata says, as a plain tensor. Copy the folder again, all from one save."
                )
            self._stored = found.location.located()
        return self._stored


def _merged(ranks: list[Metadata], folder: str) -> Metadata:
    """Merge the ranks' metadata. Where several saved the same part, the first rank's counts."""
    merged = ranks[0]
    for metadata in ranks[1:]:
        for key, entry in metadata.tensors.items():
            known = merged.tensors.setdefault(key, entry)
            if (known.shape, known.dtype) != (entry.shape, entry.dtype):
                raise CheckpointError(
                    f"The ranks' files in {folder} differ on the shape or dtype of {key!r}. "
                    "Keep the files of only one save in it."
                )
            known.parts.update({c: i for c, i in entry.parts.items() if c not in known.parts})
        merged = merged._replace(
            objects=metadata.objects | merged.objects, paths=metadata.paths | merged.paths
        )
    return merged


def _data_files(metadata_path: AnyPath, metadata: Metadata) -> dict[str, _DataFile]:
    """Check the data files' sizes, but open none yet: a rank needs few of a large job's files."""
    parts = [item for entry in metadata.tensors.values() for item in entry.parts.values()]
    ends: dict[str, int] = {}
    for item in [*parts, *metadata.objects.values()]:
        ends[item.file_name] = max(ends.get(item.file_name, 0), item.start + item.length)
    files = parallel_map(partial(open_listed, metadata_path, open_now=False), list(ends))
    for file, end in zip(files, ends.values(), strict=True):
        if file.size < end:
            raise file.truncated(end)
    return dict(zip(ends, map(_DataFile, files), strict=True))


def _tensor(
    key: str, entry: TensorEntry, files: Mapping[str, _DataFile], folder: str, stamp: bytes
) -> LazyTensor:
    if not isinstance(entry.dtype, torch.dtype):
        return unreadable(key, entry.shape, f"{folder}: this torch has no dtype for {key!r}.")
    locations = {c: _Part(key, c, item, files[item.file_name]) for c, item in entry.parts.items()}
    parts = Parts(key, folder, locations)
    if any(item.transforms for item in entry.parts.values()):
        serve = partial(_read_transformed_, parts)
        return computed(key, entry.shape, entry.dtype, serve, stamp=stamp)
    return in_files(key, entry.shape, entry.dtype, parts, stamp)


def _read_transformed_(parts: Parts, read: Read, reader: Reader) -> None:
    """Serve `read` from compressed parts, each of which has to be read whole."""
    for part, into, at in parts.windows(read.out, read.offsets):
        assert isinstance(part, _Part)
        values = _read_object(part.data.file, part.item, read.tensor.key)
        copy_(into, values[Chunk(at, tuple(into.shape)).slices])


def _read_object(file: File, item: Item, key: str) -> Any:
    if not item.transforms:
        pickled = Pickled(file, item.start, item.length)
        value = pickled.read(pickled.content, key)
    else:
        from torch.distributed.checkpoint import FileSystemReader  # slow to import

        try:
            undo: Any = FileSystemReader(".").transforms.transform_load_stream
            data = undo(None, item.transforms, file.stream(item.start, item.length)).read(-1)
            value = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except Exception as error:  # neither has an exception of its own
            raise CheckpointError(f"Cannot read {key!r} from {file.name}: {error}") from error
    file.check_unchanged()
    return value


def _split_at_extra_state(path: _Path) -> tuple[str | None, _Path]:
    """Return the key of the extra state that `path` leads into, if any, and the path within it."""
    for depth, name in enumerate(path, start=1):
        if is_extra_state(str(name)):
            return ".".join(map(str, path[:depth])), path[depth:]
    return None, ()


def _nested(leaves: list[tuple[_Path, Callable[[], object]]]) -> object:
    """Undo torch's flattening, in which a number is a place in a list."""
    children: dict[str | int, list[tuple[_Path, Callable[[], object]]]] = {}
    for path, read in leaves:
        if not path:
            return read()
        children.setdefault(path[0], []).append((path[1:], read))
    values = {name: _nested(found) for name, found in children.items()}
    if places := [name for name in values if isinstance(name, int)]:
        return [values.get(place, {}) for place in range(max(places) + 1)]  # {} leaves no key
    return values
