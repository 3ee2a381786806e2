"""Turn recording on for this thread, and off again whatever happens."""

import contextlib
import gc
import threading
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from shardinit.init import trunc_normal_
from shardinit.init.keys import deferred_keys
from shardinit.init.patching import patched
from shardinit.recipe.disguise import Disguise
from shardinit.recipe.histories import Histories
from shardinit.recipe.recorder import Recorder
from shardinit.recipe.torch_internals import is_wrapper, swap_contents, undisguised

_MAX_STRAY_BYTES = 64 * 2**20


class _Current(threading.local):
    histories: Histories | None = None


_CURRENT = _Current()


def current() -> Histories | None:
    """The recording that this thread is in."""
    return _CURRENT.histories


@contextlib.contextmanager
def recording(histories: Histories) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _CURRENT, "histories", _CURRENT.histories)
        _CURRENT.histories = histories
        if torch.get_default_device().type != "cpu":  # libraries ask, and skip their work on meta
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(deferred_keys())
        # Torch's own loops until no value is out of bounds. Every public spelling ends up here.
        stack.enter_context(patched(torch.nn.init, "_no_grad_trunc_normal_", trunc_normal_))
        stack.enter_context(Disguise(histories))
        stack.enter_context(Recorder(histories))
        yield
    if histories.refusal is not None:
        raise histories.refusal


def fill_strays(histories: Histories, kept: set[UntypedStorage]) -> None:
    """Give values to the constants that outlive a recording outside its model.

    A cache, a closure, or a module that was imported meanwhile would otherwise keep meta tensors.
    """
    strays = {*histories.states, *histories.borrowed} - kept - histories.adopted
    strays = {storage for storage in strays if storage.nbytes() <= _MAX_STRAY_BYTES}
    with undisguised():  # these are anyone's tensors, and some subclasses raise when asked
        for found in gc.get_objects() if strays else ():
            if (
                issubclass(type(found), Tensor)
                and found.is_meta
                and found.layout == torch.strided
                and not (is_wrapper(found) or is_lazy(found))
                and found.untyped_storage() in strays
                and histories.is_known(found)
            ):
                swap_contents(found, histories.values(found, "defer"))
