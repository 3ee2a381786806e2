"""Plain data as JSON, with its tensors apart. Unlike a pickle, it cannot name code to run."""

import base64
import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardinit._torch import sparse_parts
from shardinit.dtypes import dtype_name
from shardinit.errors import CheckpointError
from shardinit.layout import is_distributed
from shardinit.sources import LazyTensor

Json = Any

_AS_THEY_ARE = (type(None), bool, int, str)
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "Size": torch.Size}
_SETS: dict[str, Any] = {"set": set, "frozenset": frozenset}
_DTYPES = {dtype_name(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _array_as_json(array: Any) -> Json:
    return [array.dtype.str, list(array.shape), _text(array.tobytes())]


def _array(value: Json) -> Any:
    dtype, shape, data = value
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()


# For each type that holds no others: its class, how it becomes JSON, and how it comes back.
_LEAVES: dict[str, tuple[type, Callable[[Any], Json], Callable[[Json], object]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, _text, base64.b64decode),
    "bytearray": (bytearray, _text, lambda text: bytearray(base64.b64decode(text))),
    "dtype": (torch.dtype, dtype_name, _DTYPES.__getitem__),
    "device": (torch.device, str, torch.device),
    "ndarray": (np.ndarray, _array_as_json, _array),
    "numpy scalar": (np.generic, _array_as_json, lambda value: _array(value)[()]),
}
_NAMES = {kind: name for name, kind in (_MAPPINGS | _SEQUENCES | _SETS).items()}
_NAMES |= {kind: name for name, (kind, *_) in _LEAVES.items()}


class SavedTensor(NamedTuple):
    """A tensor in a saved entry.

    Attributes:
        values: Its values, in the global shape.
        device: The type of the device that it was on.
        split_dims: `split_dims` of the tensor that was saved.
    """

    values: LazyTensor
    device: str
    split_dims: list[int | None] | None


def split_dims(tensor: Tensor) -> list[int | None] | None:
    """Return the dim that each mesh axis splits, if any. A plain tensor has None, not a list."""
    if isinstance(tensor, DTensor):
        return [getattr(placement, "dim", None) for placement in tensor.placements]
    return [] if is_distributed(tensor) else None


def encoded(value: Any, key: str, tensors: dict[str, Tensor]) -> Json:
    """Return `value` as JSON. Its tensors are put into `tensors`, under keys that start as `key`.

    Raises:
        CheckpointError: If `value` holds anything that `decoded` could not give back.
    """
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [encoded(item, f"{key}/{at}", tensors) for at, item in enumerate(value)]
    if isinstance(value, Tensor):
        return _encoded_tensor(value, key, tensors)
    if kind is deque:
        items = encoded(list(value), key, tensors)
        return {"type": "deque", "value": items, "maxlen": value.maxlen}
    name = "numpy scalar" if isinstance(value, np.generic) else _NAMES.get(kind)
    if name is None or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OV"):
        raise CheckpointError(
            f"{key} is a {kind.__name__}, which a step cannot hold, since resuming runs no code. "
            "Keep state as tensors, arrays, numbers, strings and bytes, in dicts, lists, tuples "
            "and sets. For another library's object, pass a small wrapper whose state_dict and "
            "load_state_dict convert it."
        )
    if name in _LEAVES:
        return {"type": name, "value": _LEAVES[name][1](value)}
    if name in _MAPPINGS:
        pairs = [
            [encoded(inner, key, tensors), encoded(item, f"{key}/{inner}", tensors)]
            for inner, item in value.items()
        ]
        node = {"type": name, "value": pairs}
        if kind is OrderedDict and vars(value):  # a module's state dict has its versions there
            node["attributes"] = encoded(vars(value), key, tensors)
        return node
    items = encoded(list(value), key, tensors)
    return {"type": name, "value": sorted(items, key=json.dumps) if name in _SETS else items}


def _encoded_tensor(tensor: Tensor, key: str, tensors: dict[str, Tensor]) -> Json:
    if tensor.layout == torch.sparse_coo:  # as SGD's momentum for a sparse embedding
        parts = [*sparse_parts(tensor), list(tensor.shape), tensor.is_coalesced()]
        return {"type": "sparse tensor", "value": encoded(parts, key, tensors)}
    while key in tensors:  # as for the keys 1 and "1"
        key += "'"
    tensors[key] = tensor
    node = {"type": "tensor", "value": key, "device": tensor.device.type}
    return node if (dims := split_dims(tensor)) is None else node | {"split_dims": dims}


Place = Callable[[SavedTensor, Any], Any]
"""Returns what stands for a saved tensor. It also gets what `like` has in its place, or None."""


def decoded(node: Json, tensor_for: Callable[[Json, Any], Any], like: Any = None) -> Any:
    """Return the value that `encoded` got.

    `tensor_for` gets each tensor's node, and whatever `like` has in the same place.
    """
    if isinstance(node, list):
        likes = list(like) if isinstance(like, list | tuple | deque) else []
        likes += [None] * (len(node) - len(likes))
        return [decoded(a, tensor_for, b) for a, b in zip(node, likes, strict=False)]
    if not isinstance(node, dict):
        return node
    name, value = node["type"], node["value"]
    if name == "tensor":
        return tensor_for(node, like)
    if name in _LEAVES:
        return _LEAVES[name][2](value)
    if name in _MAPPINGS:
        result, others = _MAPPINGS[name](), like if isinstance(like, Mapping) else {}
        for inner, item in value:
            key = decoded(inner, tensor_for)
            result[key] = decoded(item, tensor_for, others.get(key))
        if "attributes" in node:
            vars(result).update(decoded(node["attributes"], tensor_for))
        return result
    items = decoded(value, tensor_for, like)
    if name == "sparse tensor":  # it shares the memory of its parts, which are filled later
        *parts, is_coalesced = items
        if not isinstance(parts[0], Tensor):  # the caller only looks at the entry
            return items
        return torch.sparse_coo_tensor(*parts, is_coalesced=is_coalesced, check_invariants=False)
    return deque(items, node["maxlen"]) if name == "deque" else (_SEQUENCES | _SETS)[name](items)
