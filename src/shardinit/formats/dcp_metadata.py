"""Read the `.metadata` of `torch.distributed.checkpoint`, a pickle, without running its code."""

import collections
import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from shardinit.errors import CheckpointError
from shardinit.formats.limits import MAX_DEPTH, SPARE_VALUES, check_key, check_shape, skim_pickle
from shardinit.layout import Chunk
from shardinit.storage import File, Index

T = TypeVar("T")

_LARGE, _ENDS = 2**22, pickle.PROTO + pickle.STOP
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
    return parse_metadata(file, lambda saved: _parsed(saved.state), "torch.distributed.checkpoint")


def parse_metadata(file: File, parse: Callable[[Any], T], writer: str) -> T:
    """Return `parse` of the pickle in `file`, in which every class and function is inert."""
    try:
        if file.size > _LARGE and file.read(0, 1) + file.read(file.size - 1, 1) != _ENDS:
            raise ValueError("it does not start and end as a pickle does")
        file.add_to_stamp(data := bytes(file.read(0, file.size)))
        skim_pickle(data)
        return parse(_Unpickler(io.BytesIO(data)).load())
    except CheckpointError:
        raise
    except Exception as error:  # unpickling can raise anything
        raise CheckpointError(
            f"{file.name} is truncated, or is not {writer}'s "
            f"({type(error).__name__}: {error}). Copy it again."
        ) from error


def _parsed(saved: dict[str, Any]) -> Metadata:
    items = {}
    for index, place in saved["storage_data"].items():
        at = place.state
        transforms = at.get("transform_descriptors") or ()
        item = Item(at["relative_path"], at["offset"], at["length"], transforms)
        is_range = type(item.start) is type(item.length) is int and min(item[1:3]) >= 0
        if not (is_range and isinstance(item.file_name, str)):
            raise ValueError("it has a part that is no range of a file")
        items[index.state["fqn"], index.state.get("offset")] = item
    noted = saved.get("planner_data")  # a planner of the user's own may note anything there
    metadata = Metadata({}, {}, {})
    for key, entry in saved["state_dict_metadata"].items():
        check_key(key)
        if isinstance(noted, dict) and isinstance(path := noted.get(key), tuple):
            if len(path) > MAX_DEPTH or not all(map(_is_name_or_place, path)):
                raise ValueError("it has a key at an impossible place")
            metadata.paths[key] = path
        if "chunks" in (fields := entry.state or {}):
            chunks = (Chunk(c.state["offsets"], c.state["sizes"]) for c in fields["chunks"])
            parts = {c: items[key, c.offsets] for c in chunks if 0 not in c.shape}
            check_shape(key, fields["size"])
            for numbers in {numbers for chunk in parts for numbers in chunk}:
                check_shape(key, numbers)
                if len(numbers) != len(fields["size"]):
                    raise ValueError(f"a part of {key!r} has other dims than the whole")
            properties = fields["properties"].state  # a dict until torch 2.1
            dtype = properties["dtype" if isinstance(properties, dict) else 0]
            metadata.tensors[key] = TensorEntry(tuple(fields["size"]), dtype, parts)
        else:
            metadata.objects[key] = items[key, None]
    return metadata


def _is_name_or_place(part: object) -> bool:
    return isinstance(part, str) or (type(part) is int and 0 <= part < SPARE_VALUES)
