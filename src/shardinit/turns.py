"""Let recordings run side by side on several threads, but a library's loader only alone.

A loader such as `from_pretrained` changes classes and the default dtype for the whole process, and
then puts back what it found. A model that another thread builds meanwhile is wrong, and two loaders
that overlap put back each other's changes for good. A replay that sets the default dtype waits too.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardinit._torch import locked, undoing
from shardinit.errors import RecordingError

PATIENCE_SECONDS = 1800.0  # a loader may be downloading


@dataclass(eq=False)
class _Turn:
    """One thread's recording, or one replayed op."""

    parents: tuple["_Turn", ...]  # the recordings that this thread works for, which wait for it
    is_running: bool = False
    is_alone: bool = False


class _Thread(threading.local):
    turn: _Turn | None = None
    parents: tuple[_Turn, ...] = ()


_THREAD = _Thread()
_LOCK = threading.RLock()
_CHANGED = threading.Condition(_LOCK)
_TURNS: set[_Turn] = set()


@contextlib.contextmanager
def taking_turn() -> Iterator[None]:
    """Start work that reads process-wide settings, once no other thread is changing them."""
    if _THREAD.turn is not None:
        yield
        return
    turn = _Turn(_THREAD.parents)

    def leave() -> None:
        _THREAD.turn = None
        _TURNS.discard(turn)
        _CHANGED.notify_all()

    with undoing(lambda: locked(_LOCK, leave)):
        _THREAD.turn = turn
        locked(_LOCK, lambda: _wait(turn, is_alone=False))
        yield


@contextlib.contextmanager
def running_alone() -> Iterator[None]:
    """Inside a turn, wait until every other thread's has ended, or waits here too."""
    turn = _THREAD.turn
    if turn is None or turn.is_alone:
        yield
        return

    def leave() -> None:
        turn.is_running, turn.is_alone = True, False
        _CHANGED.notify_all()

    with undoing(lambda: locked(_LOCK, leave)):
        locked(_LOCK, lambda: _wait(turn, is_alone=True))
        dtype = torch.get_default_dtype()
        try:
            yield
        except KeyboardInterrupt:  # the loader may not have put it back
            torch.set_default_dtype(dtype)
            raise


def as_worker(job: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `job` for another thread, so that it does not wait for this thread's recording."""
    parents = (*_THREAD.parents, *filter(None, [_THREAD.turn]))

    def run(*args: Any, **kwargs: Any) -> Any:
        before, _THREAD.parents = _THREAD.parents, parents
        try:
            return job(*args, **kwargs)
        finally:
            _THREAD.parents = before

    return run


def _wait(turn: _Turn, *, is_alone: bool) -> None:
    def is_free() -> bool:
        # A recording that has workers may be waiting for them, so their turns stand for its own.
        waiting = {parent for each in _TURNS for parent in each.parents if not parent.is_alone}
        others = _TURNS - waiting - {turn, *turn.parents}
        return not any(each.is_alone or (is_alone and each.is_running) for each in others)

    turn.is_running = False
    _TURNS.add(turn)
    _CHANGED.notify_all()
    if not _CHANGED.wait_for(is_free, PATIENCE_SECONDS):
        raise RecordingError(
            f"Another thread has been inside defer for {PATIENCE_SECONDS:.0f} seconds. A loader "
            "such as from_pretrained changes the whole process, so it cannot run beside another "
            "defer. Do not let such set-up code wait for another thread, or defer on one thread."
        )
    turn.is_running, turn.is_alone = True, is_alone
