"""The function mode that shows recorded tensors as CPU tensors.

Many initialisers skip their work on the meta device, and some conversions never reach a dispatch
mode. Inside a handler this mode is off, so `is_meta` tells the truth there.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardinit._torch import (
    SOBOL_FUNCTIONS,
    has_own_data,
    is_autocast_on,
    is_only_mode,
    map_leaves,
    no_modes,
    no_python_dispatch,
)
from shardinit.recording.addresses import Address
from shardinit.recording.autocast import is_cast, record_with_casts
from shardinit.recording.dispatch_mode import Recorder
from shardinit.recording.histories import RANDOM_INTO_REAL, StorageHistories
from shardinit.recording.shortcuts import FUNCTION_SHORTCUTS

Function = Callable[..., Any]
_CPU = torch.device("cpu")
SHOWN_DEVICE = _CPU  # the very object that a recorded tensor gives as its device
_MOVES: dict[object, object] = {Tensor.cpu: "cpu", Tensor.cuda: "cuda", Tensor.xpu: "xpu"}
_FROM_DATA = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, Tensor.new_tensor: 1}


class AppearOnCpu(TorchFunctionMode):
    """Answers for recorded tensors as CPU tensors would. The tables below hold its handlers."""

    def __init__(self, histories: StorageHistories) -> None:
        super().__init__()
        self.histories = histories

    def __torch_function__(
        self,
        func: Function,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if (shortcut := FUNCTION_SHORTCUTS.get(func)) and is_only_mode(Recorder):
            with no_python_dispatch():
                result = shortcut(self.histories, *args, **kwargs or {})
            if result is not None:
                return result
        seeds = self.histories.seeds
        if func not in _HANDLED and not (kwargs and kwargs.get("device") is not None):
            if is_autocast_on() and is_cast(func, args, kwargs or {}):
                func = functools.partial(record_with_casts, self.histories, func)
            if seeds.follows_default or (kwargs and kwargs.get("generator") is not None):
                return seeds.devices.run(None, lambda: func(*args, **kwargs or {}))
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = dict(kwargs or {})
        asked = args[1] if func is Tensor.to and len(args) > 1 else kwargs.get("device")
        is_cpu = func is Tensor.cpu or (asked is not None and _names_the_cpu(asked))
        device = _MOVES.get(func, None if asked is _CPU else asked)
        run = functools.partial(self._run, func, args, kwargs)
        result = run() if device is None else seeds.devices.run(device, run)
        if is_cpu and isinstance(result, Tensor) and result.is_meta and has_own_data(result):
            self.histories.on_cpu.add(result.untyped_storage())
        return result

    def _run(self, func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _FROM_DATA:
            return self.from_data(func, list(args), kwargs)
        if func in _ON_ANY:
            return _ON_ANY[func](self, func, *args, **kwargs)
        if args and isinstance(args[0], Tensor) and not args[0].is_meta:
            return _ON_REAL.get(func, _plain)(self, func, *args, **kwargs)
        if kwargs.get("device") is not None:
            kwargs["device"] = _CPU  # materialize chooses the device
        return _ON_RECORDED.get(func, _plain)(self, func, *args, **kwargs)

    def from_data(self, func: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Make a tensor from Python data on the CPU, since on meta torch would drop the data."""
        position = _FROM_DATA[func]
        data = args[position] if len(args) > position else None
        if isinstance(data, list | tuple):
            args[position] = map_leaves(
                data, Tensor, lambda t: self.histories.compute(t, "A list of tensors")
            )
        is_recorded = isinstance(data, Tensor) and data.is_meta
        return func(*args, **kwargs | {"device": "meta" if is_recorded else _CPU})


def _names_the_cpu(device: object) -> bool:
    """Return whether `device` is the CPU by name. A recorded tensor's `.device` does not count."""
    is_named = isinstance(device, str | torch.device) and device is not _CPU
    return is_named and str(device).startswith("cpu")


def _plain(mode: AppearOnCpu, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


def _without_modes(mode: AppearOnCpu, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    with no_modes():
        return func(*args, **kwargs)


def _on_values(mode: AppearOnCpu, func: Function, tensor: Tensor, /, *args: Any) -> Any:
    with no_modes():
        return func(mode.histories.compute(tensor, f"{func.__name__}()"), *args)


def _on_memory(
    mode: AppearOnCpu, func: Function, tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    with no_modes():
        return func(mode.histories.share(tensor, "numpy()"), *args, **kwargs)


def _in_python(mode: AppearOnCpu, func: Function, tensor: Tensor, /, *args: Any) -> Tensor:
    """Run `apply_` or `map_` on real values, since they skip a meta tensor."""
    with no_modes():
        purpose = f"{func.__name__}()"
        others = map_leaves(args, Tensor, lambda other: mode.histories.compute(other, purpose))
        values = func(mode.histories.compute(tensor, purpose), *others)
    return tensor.copy_(values)


def _tensor_split(mode: AppearOnCpu, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    def positions(tensor: Tensor) -> Any:
        with no_modes():
            return mode.histories.compute(tensor, "tensor_split()").tolist()

    rest = map_leaves(args[1:], Tensor, positions)
    return func(args[0], *rest, **kwargs)


def _format(mode: AppearOnCpu, func: Function, tensor: Tensor, spec: str) -> Any:
    return _on_values(mode, func, tensor, spec) if spec else repr(tensor)


def _to(mode: AppearOnCpu, func: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Apply only the cast in `to`, as if the tensor were on the wanted device already."""
    if args and isinstance(args[0], Tensor):
        args = (args[0].dtype, *args[1:])
    elif args and isinstance(args[0], str | int | torch.device):
        args = ("meta", *args[1:])
    if "device" in kwargs:
        kwargs["device"] = "meta"
    return func(tensor, *args, **kwargs)


def _type(mode: AppearOnCpu, func: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    result = func(tensor, *args, **kwargs)
    if isinstance(result, str):
        return result.replace(".meta.", ".")
    return tensor if result.dtype == tensor.dtype else result


def _index(mode: AppearOnCpu, func: Function, tensor: Tensor, index: Any, /, *values: Any) -> Any:
    """Turn lists of positions into tensors, which torch would make on meta without data."""

    def as_tensor(item: Any) -> Any:
        if isinstance(item, list | tuple | range) or hasattr(item, "__array_interface__"):
            positions = mode.from_data(torch.as_tensor, [item], {})
            return positions if positions.numel() else positions.long()
        return item

    def is_position(item: Any) -> bool:
        return not isinstance(item, Tensor | Sequence | slice) and item not in (None, ...)

    if isinstance(index, list) and not all(map(is_position, index)) and len(index) < 32:
        index = tuple(index)  # torch reads such a list as one index for each dim
    index = tuple(map(as_tensor, index)) if isinstance(index, tuple) else as_tensor(index)
    return func(tensor, index, *values)


def _new(mode: AppearOnCpu, func: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not isinstance(args[0], int | torch.Size | Tensor):
        return mode.from_data(Tensor.new_tensor, [tensor, *args], {})
    return func(tensor, *args)


def _set_data(mode: AppearOnCpu, func: Function, tensor: Tensor, data: Tensor) -> Any:
    if data.is_meta and not tensor.is_meta:
        mode.histories.refuse(RANDOM_INTO_REAL)
    if tensor.is_meta and not data.is_meta:
        data = mode.histories.borrow(data)
    return func(tensor, data)


def _data_ptr(mode: AppearOnCpu, func: Function, tensor: Tensor) -> Address:
    return Address(mode.histories, tensor)


def _sobol(mode: AppearOnCpu, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    def share(tensor: Tensor) -> Tensor:
        return mode.histories.share(tensor, "SobolEngine") if tensor.is_meta else tensor

    with no_modes():
        results = func(*map_leaves(args, Tensor, share), **kwargs)
        is_in_place = func.__name__.endswith("_")
        return args[0] if is_in_place else map_leaves(results, Tensor, mode.histories.borrow)


def _sparse(mode: AppearOnCpu, func: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Build a sparse tensor from the real values of its parts. It is never deferred."""
    with no_modes():
        args, kwargs = map_leaves(
            (args, kwargs), Tensor, lambda part: mode.histories.compute(part, "A sparse tensor")
        )
        return func(*args, **kwargs | {"device": _CPU})


def _itself(
    mode: AppearOnCpu, func: Function, tensor: Tensor, /, *args: Any, **kwargs: Any
) -> Tensor:
    return tensor


_ON_RECORDED: dict[object, Function] = {
    Tensor.device.__get__: lambda *_: _CPU,
    Tensor.is_meta.__get__: lambda *_: False,  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda *_: True,  # type: ignore[attr-defined]
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.data_ptr: _data_ptr,
    Tensor.tolist: _on_values,
    Tensor.numpy: _on_memory,
    Tensor.__array__: _on_memory,
    Tensor.__format__: _format,
    Tensor.to: _to,
    Tensor.type: _type,
    Tensor.new: _new,
    Tensor.__getitem__: _index,
    Tensor.__setitem__: _index,
    **dict.fromkeys([Tensor.apply_, Tensor.map_, Tensor.map2_], _in_python),
    **dict.fromkeys([Tensor.tensor_split, torch.tensor_split], _tensor_split),
    **dict.fromkeys([Tensor.cpu, Tensor.cuda, Tensor.xpu], _itself),
    **dict.fromkeys([Tensor.pin_memory, Tensor.share_memory_], _itself),
}
_ON_REAL: dict[object, Function] = {
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.__deepcopy__: _without_modes,
    Tensor.__repr__: _without_modes,
    Tensor.tolist: _without_modes,
}
_LAYOUTS = ("coo", "csr", "csc", "bsr", "bsc", "compressed")
_ON_ANY: dict[object, Function] = {
    **dict.fromkeys(SOBOL_FUNCTIONS, _sobol),
    **{getattr(torch, f"sparse_{layout}_tensor"): _sparse for layout in _LAYOUTS},
}
_HANDLED = {*_FROM_DATA, *_ON_RECORDED, *_ON_REAL, *_ON_ANY}
