"""Where a draw's key comes from: the caller, a torch generator, or the recorder."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Generator, Tensor

from shardinit._torch import no_modes, undoing
from shardinit.errors import RecordingError
from shardinit.layout import Layout
from shardinit.stream import Key

Listener = Callable[[Generator | None, list[Tensor]], None]
"""Is given an initialiser's generator, and the tensors that it is about to draw."""


class _State(threading.local):
    listener: Listener | None = None


_STATE = _State()


@contextmanager
def deferred_keys(listener: Listener = lambda generator, tensors: None) -> Iterator[None]:
    """On this thread, leave keyless draws for the recorder to name, and touch no generator."""
    before = _STATE.listener
    with undoing(lambda: setattr(_STATE, "listener", before)):
        _STATE.listener = listener
        yield


def keys_are_deferred() -> bool:
    """Return whether this thread is inside `deferred_keys`."""
    return _STATE.listener is not None


def has_no_data(tensor: Tensor) -> bool:
    """Return whether a plain tensor is on meta, which `.is_meta` hides while recording."""
    return tensor.untyped_storage().device.type == "meta"


def choose_key(key: Key | None, generator: Generator | None, layout: Layout) -> Key | None:
    """Return the key of one call's draw, or None if the recorder will name it.

    Only a keyless call on a distributed tensor communicates: it takes the first rank's key.
    """
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}.")
    if key is not None:
        if generator is not None:
            raise ValueError("key and generator both decide the values. Pass only one of them.")
        return key
    if (listener := _STATE.listener) is None:
        return Key(_read_generator(generator, layout), "")
    if not all(has_no_data(piece.tensor) for piece in layout.pieces):
        raise RecordingError(
            "A tensor that already has values cannot be drawn while recording, as the seed is "
            "not known yet. Pass key=, or initialise it outside defer."
        )
    listener(generator, [piece.tensor for piece in layout.pieces])
    return None


def _read_generator(generator: Generator | None, layout: Layout) -> int:
    """Advance the generator by one number, and return that of the layout's first rank."""
    device = torch.device("cpu") if generator is None else generator.device
    seed = torch.empty(1, dtype=torch.int64, device=device).random_(generator=generator)
    seed = layout.ranks.first(seed)
    with no_modes():  # it is on the host by now, so `detect_syncs` must not count this read
        return int(seed.item())
