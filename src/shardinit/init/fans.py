"""The fans of a shape, and a note for the recorder that they scale the next draw.

A draw keeps only its numbers. Without the note, a plain shard that was scaled by its local fans
would get another scale in every layout.
"""

import math
import threading
from typing import NamedTuple

BOTH = ("fan_in", "fan_out")


class UsedFans(NamedTuple):
    shape: tuple[int, ...]
    modes: tuple[str, ...]

    def hold_for(self, shape: tuple[int, ...]) -> bool:
        """Return whether a tensor of `shape` has the same fans."""
        return len(shape) > 1 and all(fans(shape)[m] == fans(self.shape)[m] for m in self.modes)


class _Last(threading.local):
    used: UsedFans | None = None


_LAST = _Last()


def fans(global_shape: tuple[int, ...]) -> dict[str, int]:
    if len(global_shape) < 2:
        raise ValueError(
            f"tensor needs at least 2 dims to have fans, but its shape is {tuple(global_shape)}."
        )
    outputs, inputs, *kernel = global_shape
    return {"fan_in": inputs * math.prod(kernel), "fan_out": outputs * math.prod(kernel)}


def note_fans(shape: tuple[int, ...], modes: tuple[str, ...] = BOTH) -> None:
    """Note that this thread's next draw is scaled by these fans, if it has this shape."""
    _LAST.used = UsedFans(shape, modes)


def take_fans(shape: tuple[int, ...] | None) -> UsedFans | None:
    """Return the note for a draw of `shape`, if there is one. Any note is dropped."""
    used, _LAST.used = _LAST.used, None
    return used if used is not None and used.shape == shape else None
