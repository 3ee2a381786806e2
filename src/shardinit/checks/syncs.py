"""List or refuse the ops that make the host wait for a device."""

import contextlib
import inspect
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardinit._torch import (
    OpOverload,
    TorchDispatchMode,
    interrupt_safe_context,
    operator,
    undoing,
    without_overrides,
)
from shardinit.checks.sync_ops import host_read_name, sync_name
from shardinit.errors import SyncError
from shardinit.user_frame import frames_outwards, is_user_frame

F = TypeVar("F", bound=Callable[..., Any])
_Device = torch.device | str | None

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_RUN_LATER = (
    inspect.isclass,
    inspect.isgeneratorfunction,
    inspect.iscoroutinefunction,
    inspect.isasyncgenfunction,
)
_CUDA_WARNING = "called a synchronizing CUDA operation"


@dataclass(frozen=True)
class Sync:
    """An op that makes the host wait for a device, and the line of your code that led to it.

    Attributes:
        op: The op's name, such as "item" or "nonzero".
        filename: The nearest file outside torch, NumPy, shardinit and the standard library.
        lineno: The line in that file.

    Examples:
        >>> with shardinit.detect_syncs(device="cpu") as syncs:
        ...     value = torch.ones(1).item()
        >>> syncs[0].op, syncs[0].lineno
        ('item', 2)
    """

    op: str
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}: {self.op}"


@contextlib.contextmanager
def detect_syncs(*, device: _Device = None) -> Iterator[list[Sync]]:
    """A context that lists the ops that make the host wait for a device, as `.item()` does.

    It watches this thread, and the backward passes that it starts.

    Args:
        device: Only tensors on this type of device count. By default, the accelerator. With none,
            CPU tensors are watched as if they were on one.

    Yields:
        A list that gains a `Sync` for each such op.

    Raises:
        ValueError: If `device` is not available here.

    Examples:
        >>> x = torch.arange(4.0)
        >>> with shardinit.detect_syncs(device="cpu") as syncs:
        ...     total = x[x > 1].sum().item()
        >>> [sync.op for sync in syncs]
        ['index', 'item']
    """
    syncs: list[Sync] = []
    with _watching(syncs.append, device):
        yield syncs


@overload
def forbid_syncs(function: F, /, *, device: _Device = None) -> F: ...
@overload
def forbid_syncs(*, device: _Device = None) -> "_Forbidding": ...
def forbid_syncs(function: Callable[..., Any] | None = None, /, *, device: _Device = None) -> Any:
    """Raise at the first op that makes the host wait for a device. A context or a decorator.

    It watches this thread, and the backward passes that it starts.

    Args:
        function: The function to guard, when used as `@forbid_syncs`.
        device: Only tensors on this type of device count. By default, the accelerator. With none,
            CPU tensors are watched as if they were on one.

    Returns:
        The guarded function or, without `function`, a context manager that also decorates.

    Raises:
        SyncError: At the first host sync, with its op and line.
        TypeError: If `function` is not callable, or is a class, a generator or a coroutine.
        ValueError: If `device` is not available here.

    Examples:
        >>> with shardinit.forbid_syncs(device="cpu"):
        ...     torch.ones(4).sum().item()
        Traceback (most recent call last):
        shardinit.errors.SyncError: ...: item makes the host wait for the device. ...
    """
    return _Forbidding(device) if function is None else _Forbidding(device)(function)


class _Forbidding(contextlib.AbstractContextManager[None]):
    def __init__(self, device: _Device) -> None:
        self._block = _watching(_refuse, device)

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._block.__exit__(*error)

    def __call__(self, function: F) -> F:
        if not callable(function):
            raise TypeError(f"forbid_syncs decorates a function. Did you mean device={function!r}?")
        if any(is_kind(function) for is_kind in _RUN_LATER):
            raise TypeError(
                f"The code of {function!r} runs after the call has returned, so nothing would be "
                "checked. Decorate a plain function or method, or use `with forbid_syncs():`."
            )
        return self._block(function)


def _refuse(sync: Sync) -> None:
    raise SyncError(
        f"{sync} makes the host wait for the device. Keep the value on the device, "
        "or move this line out of forbid_syncs()."
    )


@interrupt_safe_context
def _watching(on_sync: Callable[[Sync], None], device: _Device) -> Iterator[None]:
    default = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    watch = _Watch(on_sync, (default if device is None else torch.device(device)).type)
    if watch.device_type not in ("cpu", default.type):
        raise ValueError(f"device is {device!r}, which is not available here. Leave device out.")
    inside_kernels = _cuda_syncs(watch) if watch.device_type == "cuda" else contextlib.nullcontext()
    with inside_kernels, _FunctionMode(watch), _DispatchMode(watch):
        yield


class _CurrentOp(threading.local):
    """The op that this thread is in. Backward runs on a thread for each device."""

    is_judged = False  # so syncs inside it are not reported again
    name = "cuda"


class _Watch:
    """Reports each call at most once, however many syncs it makes inside."""

    def __init__(self, on_sync: Callable[[Sync], None], device_type: str) -> None:
        self.device_type = device_type
        self.current = _CurrentOp()
        self._on_sync = on_sync
        self._thread = threading.get_ident()

    def report(self, op: str) -> None:
        if self.current.is_judged:
            return
        frames = list(frames_outwards(inspect.currentframe()))
        if threading.get_ident() != self._thread:
            frames += frames_outwards(sys._current_frames().get(self._thread))  # noqa: SLF001
        frame = next(filter(is_user_frame, frames), frames[-1])
        self._on_sync(Sync(op, frame.f_code.co_filename, frame.f_lineno))

    def run_judged(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before, self.current.is_judged = self.current.is_judged, True
        try:
            return function(*args, **kwargs)
        finally:
            self.current.is_judged = before


class _FunctionMode(TorchFunctionMode):
    def __init__(self, watch: _Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _BACKWARD and set(types) <= {Tensor}:
            # Torch turns a mode off inside the calls it handles, which would hide all of backward.
            with self:
                return without_overrides(func)(*args, **kwargs)
        if name := host_read_name(func, args, kwargs, self._watch.device_type):
            self._watch.report(name)
        elif not (self._watch.device_type == "cpu" and _checks_on_cpu_alone(func, args, kwargs)):
            return func(*args, **kwargs)
        return self._watch.run_judged(func, args, kwargs)


def _checks_on_cpu_alone(func: Any, args: Any, kwargs: Any) -> bool:
    """Return whether a call reads values only for a check that a device does in its kernel."""
    if func is not torch.nn.functional.one_hot:
        return False
    return bool((args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1)


class _DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, watch: _Watch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, watch = kwargs or {}, self._watch
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        if (op := operator(func)).is_composite:
            with self:
                return op.decompose(args, kwargs)
        if name := sync_name(op, args, kwargs, watch.device_type):
            watch.report(name)
            return watch.run_judged(func, args, kwargs)
        before, watch.current.name = watch.current.name, str(op)
        try:
            return func(*args, **kwargs)
        finally:
            watch.current.name = before


@contextlib.contextmanager
def _cuda_syncs(watch: _Watch) -> Iterator[None]:
    """Report the syncs inside CUDA kernels, which torch's debug mode announces as warnings."""
    level, show = torch.cuda.get_sync_debug_mode(), warnings.showwarning

    def intercept(message: Warning | str, *details: Any, **more: Any) -> None:
        is_sync = _CUDA_WARNING in str(message)
        if is_sync:
            watch.report(watch.current.name)
        if level or not is_sync:  # An enclosing block may be listening too.
            show(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", f".*{_CUDA_WARNING}")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.showwarning = intercept
        with undoing(lambda: torch.cuda.set_sync_debug_mode(level)):
            torch.cuda.set_sync_debug_mode(level or "warn")
            yield
