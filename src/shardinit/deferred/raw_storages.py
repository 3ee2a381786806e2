"""Follow writes to a deferred tensor's storage outside `defer`, where no tensor hears of them.

Each becomes a write to a deferred tensor of the storage's bytes. A `TypedStorage` writes through
`set_` and its untyped storage, so it needs nothing more.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shardinit._torch import has_own_data, is_meta, no_function_modes, reset_versions, version
from shardinit.deferred.edits import FunctionCall
from shardinit.deferred.errors import still_deferred
from shardinit.deferred.values import contents_of, contents_on
from shardinit.deferred.watching import followed, watch_all
from shardinit.recording import is_recording


def _write(original: Callable[..., Any], storage: UntypedStorage, /, *args: Any) -> Any:
    """Apply `fill_` or `__setitem__` to a tensor of the storage's bytes."""
    if not _is_followed(storage):
        return original(storage, *args)
    getattr(_bytes_of(storage), original.__name__)(*args)
    return storage


def _copy(
    original: Callable[..., Any], storage: UntypedStorage, /, src: Any, non_blocking: Any = None
) -> Any:
    if not _is_followed(storage):
        return original(storage, src, non_blocking)
    if src.nbytes() != storage.nbytes():
        raise RuntimeError(f"size does not match: {storage.nbytes()} and {src.nbytes()} bytes")
    _bytes_of(storage).copy_(_bytes_of(src.untyped()))
    return storage


def _byteswap(original: Callable[..., Any], storage: UntypedStorage, /, dtype: torch.dtype) -> Any:
    """Refuse a deferred storage, on which torch's `byteswap` would crash the process."""
    if contents_on(storage) is not None:
        raise still_deferred("byteswap()")
    return original(storage, dtype)


def _set(original: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Follow `Tensor.set_`, which does not call `__torch_function__`."""
    if not is_meta(tensor) or is_recording() or not has_own_data(tensor):
        return original(tensor, *args, **kwargs)
    with no_function_modes():
        was_deferred, writes = contents_of(tensor) is not None, version(tensor)
    if was_deferred:
        return followed(FunctionCall(original, (tensor, *args), kwargs))
    result = original(tensor, *args, **kwargs)
    with no_function_modes():
        if contents_of(tensor) and not writes:
            reset_versions([tensor])
            watch_all([tensor])
    return result


def _is_followed(storage: UntypedStorage) -> bool:
    return contents_on(storage) is not None and not is_recording()  # a recording sees the ops


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


STORAGE_WRITES: dict[tuple[type, str], Callable[..., Any]] = {
    (UntypedStorage, "copy_"): _copy,
    (UntypedStorage, "fill_"): _write,
    (UntypedStorage, "__setitem__"): _write,
    (UntypedStorage, "byteswap"): _byteswap,
    (Tensor, "set_"): _set,
}
"""For each method, what to call in its place, with the original first."""
