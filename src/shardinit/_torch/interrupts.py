"""Undo changes to torch and to other libraries, whichever line a Ctrl-C lands on.

`with` and `finally` are not enough: a `KeyboardInterrupt` can fall between a change and its `try`,
or into the clean-up itself. So a block that changes something first notes how to undo it
(`undoing`). When an interrupt leaves an entry point (`interrupt_safe`), that runs the clean-ups
which are still pending, and puts back the modes that the thread had. A short block that must not be
left half done holds the Ctrl-C back instead (`uninterrupted`).
"""

import contextlib
import functools
import signal
import sys
import threading
import traceback
from _thread import RLock
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import overrides
from torch.utils import _device, _python_dispatch

from shardinit._torch.modes import reset_mode_flags

P = ParamSpec("P")
T = TypeVar("T")

_HOLD_BLOCKS = {"contextlib", "shardinit", "torch"}  # the user's frames are left for a debugger


class _Thread(threading.local):
    def __init__(self) -> None:
        self.pending: dict[undoing, None] = {}  # in the order of entering


_THREAD = _Thread()


class undoing:
    """Call `undo` after the block. Make the change inside the block.

    `undo` must do no harm if the change was not made, and if it is called twice.
    """

    __slots__ = ("_pending", "_undo")

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo, self._pending = undo, _THREAD.pending

    def __enter__(self) -> None:
        self._pending[self] = None

    def __exit__(self, *error: object) -> None:
        if self in self._pending:
            self._undo()
            del self._pending[self]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back SIGINT until the block has ended. Only the main thread ever gets it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending = []
    try:
        with undoing(lambda: signal.signal(signal.SIGINT, handler)):
            signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
            yield
    finally:
        if pending:
            handler(*pending[0])


def locked(lock: RLock, function: Callable[[], T]) -> T:
    """Return `function()`, called under `lock`, which this thread does not hold yet."""
    try:
        with lock:
            return function()
    except KeyboardInterrupt:
        with contextlib.suppress(RuntimeError):  # `with` has released it, as it nearly always has
            lock.release()
        raise


class _Snapshot:
    """The settings of this thread that our blocks change. Torch has no public way to save them."""

    def __init__(self) -> None:
        self.pending = set(_THREAD.pending)
        self.handled = sys.exception()
        self.function_modes = overrides._get_current_function_mode_stack()
        self.dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()
        self.function_state = torch._C._get_torch_function_state()  # type: ignore[attr-defined]
        self.device = _device.CURRENT_DEVICE
        self.has_grad = torch.is_grad_enabled()

    def restore_if_interrupted(self, error: BaseException) -> None:
        """Restore the settings if a Ctrl-C led to `error`, and raise it if `error` hides it."""
        chain: list[BaseException] = []
        link: BaseException | None = error
        while link is not None and link is not self.handled and link not in chain:
            chain.append(link)
            link = link.__context__
        interrupt = next((each for each in chain if isinstance(each, KeyboardInterrupt)), None)
        if interrupt is None:
            return
        while True:
            with contextlib.suppress(KeyboardInterrupt):  # the key may be held down
                _close_abandoned_blocks(chain)
                self._restore()
                break
        if interrupt is not error:
            raise interrupt from None

    def _restore(self) -> None:
        for block in reversed(list(_THREAD.pending)):
            if block not in self.pending:
                block.__exit__()
        torch._C._set_torch_function_state(self.function_state)  # type: ignore[attr-defined]
        while torch._C._len_torch_function_stack():
            overrides._pop_mode()
        while torch._C._len_torch_dispatch_stack():
            _python_dispatch._pop_mode()
        torch._C._set_grad_enabled(self.has_grad)
        for function_mode in self.function_modes:
            overrides._push_mode(function_mode)
        for dispatch_mode in self.dispatch_modes:
            _python_dispatch._push_mode(dispatch_mode)
        reset_mode_flags()
        _device.CURRENT_DEVICE = self.device


def _close_abandoned_blocks(errors: list[BaseException]) -> None:
    """Free the blocks that were entered and never left, which only these tracebacks refer to.

    They clean up as they are freed. Later, they would do so in the middle of other work.
    """
    for error in errors:
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals.get("__name__", "").partition(".")[0] in _HOLD_BLOCKS:
                with contextlib.suppress(RuntimeError):  # it is still running
                    frame.clear()
                    frame.f_locals  # noqa: B018 (before Python 3.13, this empties a cached copy)


def interrupt_safe(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate an entry point, so that a Ctrl-C in it leaves no patch or mode on."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        before = _Snapshot()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            before.restore_if_interrupted(error)
            raise

    return call


class _SafeBlock(contextlib.ContextDecorator, Generic[T]):
    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> None:
        self._make = make

    def _recreate_cm(self) -> "_SafeBlock[T]":
        return _SafeBlock(self._make)  # for each call of a function that it decorates

    def __enter__(self) -> T:
        self._before, self._blocks = _Snapshot(), [self._make()]
        try:
            return self._blocks[0].__enter__()
        except BaseException as error:
            self._blocks.clear()
            self._before.restore_if_interrupted(error)
            raise

    def __exit__(self, kind: Any, raised: BaseException | None, frames: Any) -> None:
        try:
            self._blocks.pop().__exit__(kind, raised, frames)
        except BaseException as error:
            self._blocks.clear()
            self._before.restore_if_interrupted(error)
            raise
        if raised is not None:
            self._before.restore_if_interrupted(raised)


def interrupt_safe_context(generator: Callable[P, Iterator[T]]) -> Callable[P, _SafeBlock[T]]:
    """`contextlib.contextmanager` for an entry point. It cannot swallow an exception."""
    make = contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def call(*args: P.args, **kwargs: P.kwargs) -> _SafeBlock[T]:
        return _SafeBlock(functools.partial(make, *args, **kwargs))

    return call
