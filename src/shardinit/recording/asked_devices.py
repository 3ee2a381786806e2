"""The devices that recorded code asks for, which decide the generator that torch would draw from.

Nothing is put on them: `materialize` chooses the devices.
"""

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from shardinit._torch import given_default_device, has_own_data


class AskedDevices:
    """Make it before the recording starts, which hides the caller's default device."""

    def __init__(self) -> None:
        self.has_accelerator_seed = False  # one that the CPU's generator did not get too
        self._outer = None if (outer := _default_type()) == "meta" else outer
        self._so_far = {self._outer}
        self._asked: str | None = None  # by the torch function that is running
        self._default: str | None = None  # around that function, where its ops cannot see it
        self._of_storage: WeakKeyDictionary[UntypedStorage, str] = WeakKeyDictionary()

    def run(self, device: object, function: Callable[[], Any]) -> Any:
        """Call a torch function that was given `device`, which may be no device at all."""
        asked = torch.device(device).type if isinstance(device, str | torch.device) else None
        asked = "cuda" if isinstance(device, int) else asked
        before, self._asked, self._default = (self._asked, self._default), asked, _default_type()
        self._so_far.add(asked)
        try:
            result = function()
        finally:
            self._asked, self._default = before
        if asked and isinstance(result, Tensor) and result.is_meta and has_own_data(result):
            self._of_storage[result.untyped_storage()] = asked
        return result

    def accelerators(self) -> list[str]:
        """Return the types of accelerator that the code has asked for, or has as its default."""
        return sorted(set(filter(None, [*self._so_far, _default_type()])) - {"cpu", "meta"})

    def type_for(self, tensors: Iterable[Tensor]) -> str:
        """Return the type of device on which torch would run an op on `tensors`."""
        storages = (t.untyped_storage() for t in tensors if t.is_meta and has_own_data(t))
        asked = self._asked or next(filter(None, map(self._of_storage.get, storages)), None)
        return asked or self._default or _default_type() or self._outer or "cpu"


def _default_type() -> str | None:
    device = given_default_device()
    return None if device is None or device.type == "cpu" else device.type
