"""Read windows of tensors in a `torch.distributed.checkpoint` folder. No collectives."""

import hashlib
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardinit.checkpoint.saved import Checkpoint, Index, Saved, file_inside
from shardinit.errors import CheckpointError
from shardinit.layout import Chunk


def open_dcp(metadata_path: Path) -> Checkpoint:
    """Unpickle the metadata, and check that the files are long enough for it."""
    reader = FileSystemReader(metadata_path.parent)
    try:
        metadata = reader.read_metadata()
        reader.set_up_storage_reader(metadata, is_coordinator=False)
    except Exception as error:  # unpickling can raise anything
        raise CheckpointError(
            f"{metadata_path} is truncated, or is not torch.distributed.checkpoint's ({error})."
        ) from error
    _check_files(metadata_path, metadata.storage_data)
    with metadata_path.open("rb") as file:  # it holds a random id of the save
        stamp = hashlib.file_digest(file, "blake2b").digest()
    tensors = {
        key: Saved(
            key, tuple(entry.size), entry.properties.dtype, partial(_read_, reader, entry), stamp
        )
        for key, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, TensorStorageMetadata)  # the other entries are pickles
    }
    return Checkpoint(tensors, is_state_dict=True)


def _check_files(metadata_path: Path, storage_data: dict[Any, Any]) -> None:
    ends: dict[str, int] = defaultdict(int)
    for chunk in storage_data.values():
        ends[chunk.relative_path] = max(ends[chunk.relative_path], chunk.offset + chunk.length)
    for name, end in ends.items():
        path = file_inside(metadata_path, name)
        if (size := path.stat().st_size) < end:
            raise CheckpointError(
                f"{path} is truncated: it has {size:,} of {end:,} bytes. Copy it again."
            )


class _IntoWindow(DefaultLoadPlanner):
    """Gives torch's reader the part of one window that each saved chunk covers."""

    def __init__(self, out: Tensor) -> None:
        super().__init__()
        self._out = out

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        return self._out[Chunk(read_item.dest_offsets, read_item.lengths).slices]


def _read_(
    reader: FileSystemReader,
    entry: TensorStorageMetadata,
    saved: Saved,
    out: Tensor,
    offsets: Index,
) -> None:
    window = ChunkStorageMetadata(torch.Size(offsets), out.shape)
    items = create_read_items_for_chunk_list(saved.key, entry, [window])
    items = [item for item in items if 0 not in item.lengths]
    if sum(math.prod(item.lengths) for item in items) != out.numel():
        raise CheckpointError(
            f"{reader.path} holds only a part of {saved.key!r}. Save it from every rank."
        )
    planner = _IntoWindow(out)
    for item in items:  # given several, the reader holds one chunk while it loads the next
        try:
            reader.read_data(LoadPlan([item]), planner).wait()
        except Exception as error:  # torch.load has no exception of its own
            raise CheckpointError(
                f"Cannot read {saved.key!r} from {reader.path}: {error}"
            ) from error
