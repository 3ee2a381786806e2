"""What `data_ptr()` returns for a recorded tensor, which has no memory."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import no_modes
from shardinit.recording.histories import StorageHistories


def _as_int(operation: Callable[[int, int], Any]) -> Callable[["Address", Any], Any]:
    def method(address: "Address", other: Any) -> Any:
        if not isinstance(other, int | Address):
            return NotImplemented
        return operation(int(address), int(other))

    return method


@functools.total_ordering
class Address:
    """Compares and adds as the eager address would, for code that looks for ties.

    It is no `int`, so ctypes asks it for the memory, as when safetensors saves a tensor. Only then
    are the values computed, or refused.
    """

    __slots__ = ("_dtype", "_histories", "_number", "_offset", "_storage")

    def __init__(self, histories: StorageHistories, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._histories, self._storage = weakref.ref(histories), weakref.ref(storage)
        self._dtype, self._offset = tensor.dtype, int(tensor.storage_offset()) * tensor.itemsize
        self._number = (id(storage) << 48) + self._offset

    @property
    def _as_parameter_(self) -> int:
        histories, storage = self._histories(), self._storage()
        if histories is None or storage is None:
            raise ReferenceError("This address was taken inside defer. Call data_ptr() again.")
        with no_modes():
            whole = torch.empty(0, dtype=self._dtype, device="meta").set_(storage)
            return histories.share(whole, "data_ptr()").data_ptr() + self._offset

    def __index__(self) -> int:
        return self._number

    def __hash__(self) -> int:
        return hash(self._number)

    def __repr__(self) -> str:
        return repr(self._number)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self._number,)

    __eq__ = _as_int(operator.eq)
    __lt__ = _as_int(operator.lt)
    __add__ = __radd__ = _as_int(operator.add)
    __sub__ = _as_int(operator.sub)
    __rsub__ = _as_int(lambda own, other: other - own)
    __mod__ = _as_int(operator.mod)
    __and__ = _as_int(operator.and_)
    __floordiv__ = _as_int(operator.floordiv)
