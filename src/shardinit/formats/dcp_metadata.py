"""Read the `.metadata` of `torch.distributed.checkpoint`, a pickle, without running its code."""

import collections
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardinit.errors import CheckpointError
from shardinit.layout import Chunk
from shardinit.storage import File, Index

_REAL = {("torch", "Size"): tuple, ("collections", "OrderedDict"): collections.OrderedDict}


class Item(NamedTuple):
    """The bytes of one part of a tensor, or of one pickled object."""

    file_name: str
    start: int
    length: int
    transforms: Sequence[str]  # such as compression


class TensorEntry(NamedTuple):
    shape: Index
    dtype: torch.dtype
    parts: dict[Chunk, Item]


class Metadata(NamedTuple):
    tensors: dict[str, TensorEntry]
    objects: dict[str, Item]
    paths: dict[str, tuple[str | int, ...]]  # where each key was, before dicts were flattened


class _Inert:
    """Stands for any class or function that the pickle names, and only keeps its state."""

    state: Any = None

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return _REAL.get((module, name), _Inert)


def read_metadata(file: File) -> Metadata:
    try:
        return _parsed(_Unpickler(io.BytesIO(file.read(0, file.size))).load().state)
    except CheckpointError:
        raise
    except Exception as error:  # unpickling can raise anything
        raise CheckpointError(
            f"{file.name} is truncated, or is not torch.distributed.checkpoint's "
            f"({type(error).__name__}: {error}). Copy it again."
        ) from error


def _parsed(saved: dict[str, Any]) -> Metadata:
    items = {}
    for index, place in saved["storage_data"].items():
        at = place.state
        transforms = at.get("transform_descriptors") or ()
        item = Item(at["relative_path"], at["offset"], at["length"], transforms)
        items[index.state["fqn"], index.state.get("offset")] = item
    paths = saved.get("planner_data")
    metadata = Metadata({}, {}, paths if isinstance(paths, dict) else {})
    for key, entry in saved["state_dict_metadata"].items():
        if "chunks" in (fields := entry.state or {}):
            chunks = (Chunk(c.state["offsets"], c.state["sizes"]) for c in fields["chunks"])
            parts = {c: items[key, c.offsets] for c in chunks if 0 not in c.shape}
            properties = fields["properties"].state  # a dict until torch 2.1
            dtype = properties["dtype" if isinstance(properties, dict) else 0]
            metadata.tensors[key] = TensorEntry(fields["size"], dtype, parts)
        else:
            metadata.objects[key] = items[key, None]
    return metadata
