"""Apply the CPU's autocast to meta tensors, which torch leaves alone.

Torch has no list of what it casts, and it also casts inside composite ops such as `einsum`. So the
call runs on proxies that claim to be CPU tensors. Autocast casts those, and each op that results
is passed on to the tensors behind them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardinit._torch.modes import EagerDispatchMode, no_function_modes, reset_mode_flags
from shardinit._torch.operators import OpOverload, map_leaves, operator
from shardinit._torch.tensors import has_own_data

is_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled
"""For any type of device. It is quick enough to ask at every op."""

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU"}
_PYTHON_OPS = ("torch.nn.functional", "torch.functional")
_OPERATORS = {"__matmul__": "matmul", "__rmatmul__": "matmul", "__pow__": "pow"}


def has_autocast_rule(function: Callable[..., Any], device_type: str) -> bool:
    """Whether autocast for this type of device casts the inputs of this very function or op."""
    key = _KEYS.get(device_type, "AutocastCUDA")  # other accelerators share its rules
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return any(has_kernel(op.name(), key) for op in _overloads(function))


@functools.lru_cache(maxsize=4096)
def may_autocast(function: Callable[..., Any]) -> bool:
    """Whether it has a rule, or calls ops that may have one. Views and in-place ops have none."""
    ops = [operator(op) for op in _overloads(function)]
    return (
        getattr(function, "__module__", None) in _PYTHON_OPS
        or any(has_autocast_rule(function, device_type) for device_type in _KEYS)
        or any(op.is_composite and not op.is_view and not op.written for op in ops)
    )


def run_as_on_cpu(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    before_op: Callable[[OpOverload], object] = lambda op: None,
) -> Any:
    """`function(*args, **kwargs)`, with the casts that autocast would make for CPU tensors."""
    mode = _BehindProxies(before_op)
    args, kwargs = map_leaves((tuple(args), dict(kwargs)), Tensor, mode.proxy)
    try:
        with mode:
            result = function(*args, **kwargs)
    finally:
        reset_mode_flags()
    if isinstance(result, tuple):  # it may have named fields
        return type(result)(map_leaves(tuple(result), _Proxy, _behind))
    return map_leaves(result, _Proxy, _behind)


@functools.lru_cache(maxsize=4096)
def _overloads(function: Callable[..., Any]) -> list[OpOverload]:
    if isinstance(function, OpOverload):
        return [function]
    name = getattr(function, "__name__", "__")
    name = _OPERATORS.get(name, name)
    packet = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    ops = (getattr(packet, overload) for overload in packet.overloads())
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]


class _Proxy(Tensor):
    tensor: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented  # `_BehindProxies` comes first


def _behind(proxy: _Proxy) -> Tensor:
    return proxy.tensor


class _BehindProxies(EagerDispatchMode):
    def __init__(self, before_op: Callable[[OpOverload], object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.before_op = before_op
        self.proxies: dict[int, _Proxy] = {}
        with torch._C._DisableAutocast():
            self.keys = (
                torch._C._dispatch_tls_local_include_set(),
                torch._C._dispatch_tls_local_exclude_set(),
            )

    def proxy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.proxies:
            with no_function_modes():
                if not has_own_data(tensor):
                    return tensor
                layout = tensor.shape, tensor.stride(), tensor.storage_offset()
                proxy = Tensor._make_wrapper_subclass(
                    _Proxy, *layout, dtype=tensor.dtype, device=torch.device("cpu")
                )
            proxy.tensor, self.proxies[id(tensor)] = tensor, proxy
        return self.proxies[id(tensor)]

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.before_op(func)
        args, kwargs = map_leaves((args, kwargs or {}), _Proxy, _behind)
        if kwargs.get("device") is not None and args and getattr(args[0], "is_meta", False):
            kwargs["device"] = torch.device("meta")  # it was taken from a proxy
        # The caller's dispatch keys, so that autograd sees the op on the true tensors.
        with torch._C._ForceDispatchKeyGuard(*self.keys), no_function_modes():
            result = func(*args, **kwargs)
        return map_leaves(result, Tensor, self.proxy)
