"""Deterministic allocation for every dtype. Torch's own fill raises for bits and packed types."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import (
    TorchDispatchMode,
    has_own_data,
    inner_tensors,
    interrupt_safe,
    interrupt_safe_context,
    is_mode_active,
    keeping_inductor_setting,
    locked,
    undoing,
)

_SETTINGS: Any = torch.utils.deterministic
_ATEN = torch.ops.aten
_ALLOCATE = {
    _ATEN.empty,
    _ATEN.empty_like,
    _ATEN.empty_permuted,
    _ATEN.empty_strided,
    _ATEN.new_empty,
    _ATEN.new_empty_strided,
}
_RESIZE = {_ATEN.resize_, _ATEN.resize_as_}

_QUANTISED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
# The dtype to write a storage as, and the value. Other floats take NaN, and the rest zero bytes.
_FILLS: dict[torch.dtype, tuple[torch.dtype, float]] = {
    **{dtype: (dtype, torch.iinfo(dtype).max) for dtype in _SIGNED},
    **dict.fromkeys(_UNSIGNED, (torch.uint8, 0xFF)),
    torch.bool: (torch.uint8, 1),
    torch.float4_e2m1fn_x2: (torch.uint8, 0),
}
if hasattr(torch, "bcomplex32"):  # it has no `fill_`; these are the bits of NaN + 0j
    _FILLS[torch.bcomplex32] = (torch.int32, 0x7FC0)


@dataclass
class DeterministicMode:
    """What `deterministic` yields. `filled_bytes` counts the bytes filled in the block so far."""

    filled_bytes: int = 0


@interrupt_safe
def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """Allocate as `torch.empty` does, for every unquantised dtype in deterministic mode too.

    Args:
        *size: The shape, as integers or as one sequence.
        dtype: The dtype. By default, torch's.
        device: The device. By default, torch's.

    Returns:
        A new tensor. In deterministic mode it holds NaN, the largest integer, True, or zeros for
        bits and packed types, unless `torch.utils.deterministic.fill_uninitialized_memory` is off.

    Raises:
        ValueError: If `dtype` is quantised.

    Examples:
        >>> with shardinit.deterministic():
        ...     shardinit.empty(2, dtype=torch.bits8).view(torch.uint8).tolist()
        [0, 0]
    """
    if dtype in _QUANTISED:
        raise ValueError(f"dtype {dtype} is quantised, and needs a scale. Use an integer dtype.")
    shape: Any = size[0] if len(size) == 1 and not isinstance(size[0], int) else size
    if is_mode_active(_FillMode) or not torch.are_deterministic_algorithms_enabled():
        return torch.empty(shape, dtype=dtype, device=device)
    with _TORCH_FILL.off() as wanted:
        tensor = torch.empty(shape, dtype=dtype, device=device)
        if wanted:
            _fill_storage_(tensor, 0)
    return tensor


@interrupt_safe_context
def deterministic(*, fill: bool = True) -> Iterator[DeterministicMode]:
    """A context with deterministic algorithms, in which torch's allocations behave like `empty`.

    The settings are restored on exit.

    Args:
        fill: If false, keep the algorithms, and skip the fills of new memory.

    Yields:
        An object whose `filled_bytes` counts the bytes filled in the block so far.

    Raises:
        TypeError: If `fill` is no bool.

    Examples:
        >>> with shardinit.deterministic() as mode:
        ...     torch.empty(2)
        tensor([nan, nan])
        >>> mode.filled_bytes
        8
    """
    if not isinstance(fill, bool):
        raise TypeError(f"fill must be True or False, not {fill!r}.")
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = _SETTINGS.fill_uninitialized_memory
    mode = DeterministicMode()

    def restore() -> None:
        _SETTINGS.fill_uninitialized_memory = filled
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)

    with keeping_inductor_setting(), undoing(restore):
        torch.use_deterministic_algorithms(True)
        _SETTINGS.fill_uninitialized_memory = fill
        with _FillMode(mode):
            yield mode


class _TorchFill:
    """Torch's fill setting. The process shares it, so the last thread to leave restores it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._inside: set[object] = set()
        self._setting = False

    @contextlib.contextmanager
    def off(self) -> Iterator[bool]:
        """Turn the fill off, and yield whether torch would have filled."""

        def enter() -> None:
            if not self._inside:
                self._setting = _SETTINGS.fill_uninitialized_memory
            self._inside.add(enter)
            _SETTINGS.fill_uninitialized_memory = False

        def leave() -> None:
            if self._inside == {enter}:
                _SETTINGS.fill_uninitialized_memory = self._setting
            self._inside.discard(enter)

        with undoing(lambda: locked(self._lock, leave)):
            locked(self._lock, enter)
            yield self._setting and torch.are_deterministic_algorithms_enabled()


_TORCH_FILL = _TorchFill()


class _FillMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, mode: DeterministicMode) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mode = mode

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, op = kwargs or {}, getattr(func, "overloadpacket", None)
        # Around every op, as `zeros` and `clone` allocate through the fill that raises.
        with _TORCH_FILL.off() as wanted:
            if not (wanted and (op in _ALLOCATE or op in _RESIZE)):
                return func(*args, **kwargs)
            resized = args[0] if op in _RESIZE else kwargs.get("out")
            has_old = resized is not None and has_own_data(resized)
            kept = resized.untyped_storage().nbytes() if has_old else 0
            result = func(*args, **kwargs)
            if has_old or resized is None:
                self._mode.filled_bytes += _fill_storage_(result, kept)
            return result


def _fill_storage_(tensor: Tensor, kept_bytes: int) -> int:
    """Fill a tensor's storage past its first `kept_bytes`, and return the bytes written."""
    if not has_own_data(tensor):
        return sum(_fill_storage_(inner, 0) for inner in inner_tensors(tensor))
    storage = tensor.untyped_storage()
    dtype, value = _fill_for(tensor.dtype)
    start = -(-kept_bytes // dtype.itemsize)
    count = storage.nbytes() // dtype.itemsize - start
    if count <= 0 or storage.device.type == "meta":
        return 0
    flat = torch.empty(0, dtype=dtype, device=storage.device)
    flat.set_(storage, start, (count,), (1,)).fill_(value)
    return count * dtype.itemsize


def _fill_for(dtype: torch.dtype) -> tuple[torch.dtype, float]:
    has_nan = dtype.is_floating_point or dtype.is_complex
    return _FILLS.get(dtype, (dtype, math.nan) if has_nan else (torch.uint8, 0))
