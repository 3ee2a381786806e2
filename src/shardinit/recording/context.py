"""Turn recording on for this thread, and off again whatever happens."""

import contextlib
import gc
import threading
from collections.abc import Iterator

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from shardinit._torch import (
    has_own_data,
    ignoring_loads_in_fsdp,
    install_,
    interrupt_safe_context,
    no_function_modes,
    reset_mode_flags,
    undoing,
    with_subclass_functions,
    wrappers_on_meta,
)
from shardinit.recording.dispatch_mode import Recorder
from shardinit.recording.function_mode import SHOWN_DEVICE, AppearOnCpu
from shardinit.recording.histories import StorageHistories, count_collections
from shardinit.recording.libraries import patching_libraries
from shardinit.recording.seeded_draws import following_seeds
from shardinit.recording.threads import watching_workers
from shardinit.recording.value_readers import giving_values
from shardinit.turns import taking_turn

_MAX_ESCAPED_BYTES = 64 * 2**20
_MAX_SAVED_BYTES = 64 * 2**10  # a state dict that is left lying about must not be read


class _Current(threading.local):
    histories: StorageHistories | None = None


_CURRENT = _Current()


def current_recording() -> StorageHistories | None:
    """The recording that this thread is in."""
    return _CURRENT.histories


def is_recording() -> bool:
    return _CURRENT.histories is not None


@interrupt_safe_context
def recording(histories: StorageHistories) -> Iterator[None]:
    outer = _CURRENT.histories
    with contextlib.ExitStack() as stack:
        stack.enter_context(taking_turn())
        stack.enter_context(undoing(lambda: setattr(_CURRENT, "histories", outer)))
        _CURRENT.histories = histories
        if torch.get_default_device().type != "cpu":  # libraries ask, and skip their work on meta
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(with_subclass_functions())
        stack.enter_context(following_seeds(histories))
        stack.enter_context(giving_values(histories))
        stack.enter_context(watching_workers(histories))
        stack.enter_context(ignoring_loads_in_fsdp())
        stack.enter_context(patching_libraries())
        stack.enter_context(wrappers_on_meta(SHOWN_DEVICE))
        stack.enter_context(AppearOnCpu(histories))
        stack.callback(reset_mode_flags)
        stack.enter_context(Recorder(histories))
        yield
    if histories.refusal is not None:
        raise histories.refusal


def fill_escaped_constants(histories: StorageHistories, kept: set[UntypedStorage]) -> None:
    """Give values to the constants that outlive a recording outside its model.

    A cache, a closure, or a module that was imported meanwhile would otherwise keep meta tensors.
    """
    escaped = {*histories.states, *histories.borrowed} - kept - histories.adopted
    escaped = {storage for storage in escaped if storage.nbytes() <= _MAX_ESCAPED_BYTES}
    # With no collection since, all that the recording made is still among the youngest objects.
    generation = 0 if count_collections() == histories.collections else None
    with no_function_modes():  # these are anyone's tensors, and some subclasses raise when asked
        for found in gc.get_objects(generation) if escaped else ():
            if (
                issubclass(type(found), Tensor)
                and found.is_meta
                and has_own_data(found)
                and not is_lazy(found)
                and found.untyped_storage() in escaped
                and histories.is_known(found)
                and (found.nbytes <= _MAX_SAVED_BYTES or not histories.read(found).traits.is_saved)
            ):
                install_(found, histories.values(found, "defer"))
