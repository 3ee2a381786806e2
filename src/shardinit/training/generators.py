"""The global generators of torch, NumPy and Python."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from shardinit.dtypes import raw_bytes
from shardinit.training.states import Entry, SavedEntries, Sharing, State


class GeneratorState(State):
    """Each rank gets its own back. On another number of ranks, each gets a new seed."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def entries(self) -> Mapping[str, Entry]:
        states = _states()
        # The device's generator may be the only one that has moved since the last step.
        parts = [bytes(raw_bytes(state)) for state in states["torch"].values()]
        return {
            "states": Entry(states, Sharing.ALWAYS_BY_RANK),
            "seed": Entry(_hashed(b"".join(parts)), Sharing.ONCE_AND_BY_RANK),
        }

    def check(self, saved: SavedEntries) -> None:
        saved.peek("seed")

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        # Torch's CPU generator and NumPy's take only 32 bits, so the rank is added, not hashed in.
        seed = (_hashed(str(saved.read("seed")).encode()) + self._rank) % 2**32
        states = saved.read("states") if saved.can_read("states") else None

        def load() -> None:
            torch.manual_seed(seed)  # also for a type of device that the saved run did not use
            if states is None:
                np.random.seed(seed)
                random.seed(seed)
            else:
                _set_states(states)

        return load


@contextlib.contextmanager
def generators_unchanged() -> Iterator[None]:
    """Undo the draws of the block, so that saving a run does not change its course."""
    states = _states()
    try:
        yield
    finally:
        _set_states(states)


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=4).digest(), "little")


def _device_modules() -> dict[str, Any]:
    """Return what has `get_rng_state`, for each type of device that this process uses."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    module = accelerator and torch.get_device_module(accelerator)
    if accelerator is None or not getattr(module, "is_initialized", lambda: True)():
        return {"cpu": torch}
    return {"cpu": torch, accelerator.type: module}


def _states() -> dict[str, Any]:
    return {
        "torch": {name: module.get_rng_state() for name, module in _device_modules().items()},
        "numpy": np.random.get_state(legacy=False),
        "python": random.getstate(),
    }


def _set_states(states: Mapping[str, Any]) -> None:
    for name, module in _device_modules().items():
        if name in states["torch"]:
            module.set_rng_state(states["torch"][name])
    np.random.set_state(states["numpy"])
    random.setstate(states["python"])
