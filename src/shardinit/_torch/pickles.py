"""The unpickler behind `torch.load(weights_only=True)`, without reading any storage.

`torch.load(map_location="meta")` is not enough. It reads all of a file in the old format, and it
computes where a zip file's records would be if torch wrote them, which is wrong for any other.
"""

from collections.abc import Callable
from typing import IO, Any

import torch
from torch import _weights_only_unpickler

from shardinit._torch import internals


def unpickle_weights_only(
    stream: IO[bytes], on_storage: Callable[[str, torch.UntypedStorage], None]
) -> Any:
    """The next pickle in `stream`, on meta storages. `on_storage` gets each, once, with its key."""
    storages: dict[str, torch.UntypedStorage] = {}

    def persistent_load(saved_id: tuple[Any, ...]) -> torch.TypedStorage:
        _, kind, key, _, numel, *view = saved_id
        if any(view):
            raise ValueError("it has views of storages, from before torch 0.4")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if key not in storages:
            # Torch has no quantised meta tensors. Memory that is never touched costs nothing.
            device = "cpu" if str(dtype).startswith("torch.q") else "meta"
            storages[key] = torch.UntypedStorage(numel * dtype.itemsize, device=device)
            on_storage(key, storages[key])
        return torch.TypedStorage(wrap_storage=storages[key], dtype=dtype, _internal=True)

    unpickler: Any = _weights_only_unpickler.Unpickler(stream, encoding="utf-8")
    unpickler.persistent_load = persistent_load
    try:
        return unpickler.load()
    finally:  # keep the next `torch.load` from checking the indices of our sparse tensors
        getter = internals.GET_SPARSE_TO_CHECK
        pending = getter.get()() if getter.is_present() else internals.SPARSE_TO_CHECK.get()
        pending[:] = [tensor for tensor in pending if not tensor.is_meta]
