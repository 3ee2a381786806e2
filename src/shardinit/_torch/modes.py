"""Dispatch modes and function modes. Torch documents both, but keeps their controls private."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode_stack,
    _pop_mode,
    _push_mode,
)

_PYTHON = torch._C.DispatchKey.Python


class EagerDispatchMode(TorchDispatchMode):
    """A mode that never runs under `torch.compile`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import torch._dynamo at the first op, which takes seconds


Switch = Callable[[], contextlib.AbstractContextManager[None]]

no_function_modes: Switch = torch._C.DisableTorchFunction
"""Turn `__torch_function__` off, so that a recorded tensor shows its true device."""

no_autocast: Switch = torch._C._DisableAutocast
"""For every type of device at once, and far quicker than `torch.autocast(enabled=False)`."""

no_python_dispatch: Switch = torch._C._DisableTorchDispatch
"""Hide ops from dispatch modes and from wrappers alike. It is quicker than `no_modes`."""


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Run ops unseen by modes, autocast and autograd. Torch has no public way to pause a mode."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with no_function_modes(), no_autocast():
            has_grad = torch.is_grad_enabled()
            try:  # as `torch.no_grad()`, which alone costs as much as all the rest
                torch._C._set_grad_enabled(False)
                yield
            finally:
                torch._C._set_grad_enabled(has_grad)
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def no_modes_again() -> contextlib.AbstractContextManager[None]:
    """Return `no_modes()`, for code that mostly runs inside it already. There, this is free."""
    is_needed = (
        torch._C._len_torch_dispatch_stack()
        or not torch._C._is_torch_function_all_disabled()
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
    )
    return no_modes() if is_needed else contextlib.nullcontext()


def reset_mode_flags() -> None:
    """Tell torch that no dispatch mode is on, if this thread has none.

    Torch notes that in globals, which each mode puts back as it found them. Modes that overlap on
    two threads would leave them set, and `torch.compile` would compile nothing from then on.
    """
    if not torch._C._len_torch_dispatch_stack():
        _python_dispatch._is_in_torch_dispatch_mode = False
        _python_dispatch._is_in_non_infra_torch_dispatch_mode = False
        _python_dispatch._is_in_any_mode_without_ignore_compile_internals = False
        torch._C._dynamo.guards.set_is_in_mode_without_ignore_compile_internals(False)


def is_only_mode(kind: type[TorchDispatchMode]) -> bool:
    """Whether a call that is passed on now would meet one mode of this kind, and no other."""
    return (
        not torch._C._len_torch_function_stack()
        and torch._C._len_torch_dispatch_stack() == 1
        and type(torch._C._get_dispatch_stack_at(0)) is kind
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON)
    )


def is_mode_active(kind: type[TorchDispatchMode]) -> bool:
    """Whether such a mode is on torch's stack, which follows backward to other threads."""
    return any(isinstance(mode, kind) for mode in _get_current_dispatch_mode_stack())


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a Python function of torch's that does not hand itself to `__torch_function__`."""
    tests = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = types.FunctionType(
        function.__code__, function.__globals__ | tests, argdefs=function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def given_default_device() -> torch.device | None:
    """Return the device of the innermost `with torch.device(...)`, as it was given.

    `torch.get_default_device` asks a new tensor, which in a recording claims to be on the CPU.
    """
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def is_unobserved(tensor: Tensor) -> bool:
    """Whether the dispatcher would take an op on `tensor` straight to its device's kernel.

    No mode, subclass, transform, tracer or profiler would see it. Torch has no public way to ask.
    """
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in (Tensor, nn.Parameter)
        or torch.overrides.has_torch_function_unary(tensor)
        or tensor.is_meta
        or tensor.is_neg()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._is_functional_tensor(tensor)
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )
