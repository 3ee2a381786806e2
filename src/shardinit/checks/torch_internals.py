"""Every use of torch's private API that the checks need."""

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "argument_names",
    "has_own_data",
    "inner_tensors",
    "is_composite",
    "is_mode_active",
    "keeping_inductor_setting",
    "non_persistent_names",
    "run_composite",
    "without_overrides",
]

_KEYS = torch._C.DispatchKey


def is_mode_active(kind: type[TorchDispatchMode]) -> bool:
    return any(isinstance(mode, kind) for mode in _get_current_dispatch_mode_stack())


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether `op` only calls other ops. A mode sees such an op whole where autograd is skipped."""
    name, has_kernel = op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, _KEYS.CompositeImplicitAutograd)
        and not any(has_kernel(name, key) for key in (_KEYS.CPU, _KEYS.CUDA))
    )


def run_composite(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a Python function of torch's that does not hand itself to `__torch_function__`."""
    tests = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = types.FunctionType(
        function.__code__, function.__globals__ | tests, argdefs=function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def has_own_data(tensor: Tensor) -> bool:
    """Whether the elements lie in the tensor's own storage, as its dtype and strides say."""
    return (
        tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    )


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensors that a wrapper such as `DTensor` keeps its data in."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    parts = [getattr(tensor, name) for name in flatten(tensor)[0]] if flatten else []
    return [part for part in parts if isinstance(part, Tensor)]


def non_persistent_names(module: nn.Module) -> Collection[str]:
    return module._non_persistent_buffers_set


@contextlib.contextmanager
def keeping_inductor_setting() -> Iterator[None]:
    """Undo what `torch.use_deterministic_algorithms` does to the compiler's own setting."""
    from torch._inductor import config

    with config.patch(deterministic=config.deterministic):
        yield
