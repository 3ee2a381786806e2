"""Dispatch modes and function modes. Torch documents both, but keeps their controls private."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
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
        return False  # or the first op would import torch._dynamo, which takes seconds


Switch = Callable[[], contextlib.AbstractContextManager[None]]

no_function_modes: Switch = torch._C.DisableTorchFunction
"""Turn `__torch_function__` off, so that a recorded tensor shows its true device."""

no_python_dispatch: Switch = torch._C._DisableTorchDispatch
"""Hide ops from dispatch modes and from wrappers alike. It is quicker than `no_modes`."""


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Run ops unseen by any mode and by autograd. Torch has no public way to pause a mode."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        with no_function_modes(), torch.no_grad():
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def is_only_mode(kind: type[TorchDispatchMode]) -> bool:
    """Whether a call that is passed on now would meet one mode of this kind, and no other."""
    return (
        not torch._C._len_torch_function_stack()
        and torch._C._len_torch_dispatch_stack() == 1
        and type(torch._C._get_dispatch_stack_at(0)) is kind
        and not torch._C._dispatch_tls_is_dispatch_key_excluded(_PYTHON)
    )


def is_mode_active(kind: type[TorchDispatchMode]) -> bool:
    """Ask torch's own stack, which unlike a flag of ours follows backward to other threads."""
    return any(isinstance(mode, kind) for mode in _get_current_dispatch_mode_stack())


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a Python function of torch's that does not hand itself to `__torch_function__`."""
    tests = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = types.FunctionType(
        function.__code__, function.__globals__ | tests, argdefs=function.__defaults__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
