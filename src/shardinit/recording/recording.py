"""`Recording`, through which the rest of shardinit starts, reads and changes a recording."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from shardinit._torch import (
    has_own_data,
    hearing_of_fans,
    ignoring_loads_in_fsdp,
    install_,
    interrupt_safe_context,
    no_function_modes,
    no_modes,
    no_modes_again,
    no_python_dispatch,
    reset_mode_flags,
    undoing,
    with_subclass_functions,
    wrappers_on_meta,
)
from shardinit.errors import RecordingError
from shardinit.init import note_fans, take_fans
from shardinit.layout import StridedRegion
from shardinit.recipe import Copy, Load, Recipe, Renamer, Step, View, lazy_replay, name_draws
from shardinit.recording.dispatch_mode import Recorder
from shardinit.recording.function_mode import SHOWN_DEVICE, AppearOnCpu
from shardinit.recording.histories import StorageHistories
from shardinit.recording.libraries import patching_libraries
from shardinit.recording.seeded_draws import following_seeds
from shardinit.recording.seeds import NamedView
from shardinit.recording.threads import watching_workers
from shardinit.recording.value_readers import giving_values
from shardinit.sources import LazyTensor
from shardinit.turns import taking_turn

_MAX_ESCAPED_BYTES = 64 * 2**20
_MAX_SAVED_BYTES = 64 * 2**10  # a state dict that is left lying about must not be read


class Recording:
    """The values of the meta tensors that some code makes or edits, as steps.

    Each method turns torch's modes off for its own work, so it may be called from recorded code.
    """

    def __init__(self) -> None:
        self._histories = StorageHistories()
        self._collections = _count_collections()

    @interrupt_safe_context
    def active(self) -> Iterator["Recording"]:
        """Record the ops that this thread runs in the block."""
        histories, outer = self._histories, _CURRENT.recording
        with contextlib.ExitStack() as stack:
            stack.enter_context(taking_turn())
            stack.enter_context(undoing(lambda: setattr(_CURRENT, "recording", outer)))
            _CURRENT.recording = self
            if torch.get_default_device().type != "cpu":  # libraries skip their work on meta
                stack.enter_context(torch.device("cpu"))
            stack.enter_context(with_subclass_functions())
            stack.enter_context(following_seeds(histories))
            take_fans(None)  # from before the recording
            stack.enter_context(hearing_of_fans(note_fans))
            stack.enter_context(giving_values(histories))
            stack.enter_context(watching_workers(histories))
            stack.enter_context(ignoring_loads_in_fsdp())
            stack.enter_context(patching_libraries())
            stack.enter_context(wrappers_on_meta(SHOWN_DEVICE))
            stack.enter_context(AppearOnCpu(histories))
            stack.callback(reset_mode_flags)
            stack.enter_context(Recorder(histories))
            try:
                yield self
            except Exception as error:  # a library may have wrapped the refusal in its own error
                if histories.refusal is None or isinstance(error, RecordingError):
                    raise
        if histories.refusal is not None:
            raise histories.refusal

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a new recorded tensor that nothing has written yet."""
        with no_modes():
            tensor = torch.empty(tuple(shape), dtype=dtype, device="meta")
            self._histories.start(tensor)
        return tensor

    def tensor(self, view: View) -> Tensor:
        """Return a new contiguous recorded tensor with the values of `view`."""
        with no_function_modes(), no_python_dispatch():
            tensor = torch.empty(view.region.shape, dtype=view.dtype, device="meta")
            self._histories.start_from(tensor, view)
        return tensor

    def view(self, tensor: Tensor) -> View:
        """Return the values that `tensor` has now. Later writes do not change the result."""
        with no_modes_again():
            return self._histories.read(tensor)

    def assign(self, tensor: Tensor, values: View | Step) -> None:
        """Overwrite `tensor` with a copy of a view, or with the result of a step."""
        with no_modes_again():
            self._histories.write(tensor, Copy(values) if isinstance(values, View) else values)

    def adopt(self, tensor: Tensor, view: View | None = None) -> None:
        """Note that a meta tensor is older than the recording, and has the values of `view`.

        Without `view`, it keeps the values that an earlier recording gave it, if any.
        """
        with no_modes_again():
            self._histories.adopt(tensor, view)

    def compute(self, tensor: Tensor, purpose: str) -> Tensor:
        """Return a real tensor with the values of `tensor`, or refuse in the name of `purpose`."""
        return self._histories.compute(tensor, purpose)

    def rename_draws(self, tensors: Iterable[Tensor], renamer: Renamer) -> None:
        """Rename the draws that the storages of `tensors` depend on."""
        histories = self._histories
        with no_modes():
            for storage, tensor in {t.untyped_storage(): t for t in tensors}.items():
                histories.states[storage] = renamer.state(histories.state(tensor))

    def refuse(self, message: str) -> NoReturn:
        """Raise a `RecordingError` now, and again at the end in case the code swallows it."""
        self._histories.refuse(message)

    def raise_if_refused(self) -> None:
        """Raise a refusal that the code has swallowed, before it starts some long work in vain."""
        if self._histories.refusal is not None:
            raise self._histories.refusal

    # What the code has left, for the time after `active`.

    @property
    def has_drawn(self) -> bool:
        """Whether the code made a random draw."""
        return self._histories.has_drawn

    @property
    def edited_storages(self) -> frozenset[UntypedStorage]:
        """The storages that are older than the recording, and that it wrote to."""
        return frozenset(self._histories.edited)

    @property
    def cpu_storages(self) -> frozenset[UntypedStorage]:
        """The storages for which the code asked for the CPU by name."""
        return frozenset(self._histories.on_cpu)

    def made(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is on a meta storage that this recording started."""
        storage = self._histories.storage_of(tensor)
        return storage is not None and storage not in self._histories.adopted

    def final_views(self, tensors: Iterable[Tensor]) -> list[View]:
        """Return each tensor as a region of its whole storage, so that aliases share a state."""
        with no_modes():
            return [View(self._histories.final_state(t), StridedRegion.of(t)) for t in tensors]

    def name_draws(self, tensors: Sequence[NamedView]) -> list[View]:
        """Name the draws after `tensors`. Return the views, with torch's values where seeded."""
        name_draws([(tensor.name, tensor.view) for tensor in tensors])
        with no_modes():
            return self._histories.seeds.with_torchs_values(tensors)

    def fill_escaped_constants(self, kept: Iterable[Tensor] = ()) -> None:
        """Give real values to the constants that outlive the recording, other than `kept`.

        A cache, a closure or a module that the code imported would otherwise keep meta tensors.
        Nothing but the garbage collector knows which tensors lie on a storage. Weak references
        would not do: no mode sees a `Parameter` being made, and they make `swap_tensors` raise.
        """
        histories = self._histories
        with no_function_modes():  # these are anyone's tensors, and some subclasses raise if asked
            escaped = {*histories.states, *histories.borrowed} - histories.adopted
            escaped -= {tensor.untyped_storage() for tensor in kept}
            escaped = {storage for storage in escaped if storage.nbytes() <= _MAX_ESCAPED_BYTES}
            # With no collection since, all that the recording made is in the youngest generation.
            generation = 0 if _count_collections() == self._collections else None
            for found in gc.get_objects(generation) if escaped else ():
                if (
                    issubclass(type(found), Tensor)
                    and found.is_meta
                    and has_own_data(found)
                    and not is_lazy(found)
                    and found.untyped_storage() in escaped
                    and histories.is_known(found)
                    and (found.nbytes <= _MAX_SAVED_BYTES or not self.view(found).traits.is_saved)
                ):
                    install_(found, histories.compute(found, "defer"))


class _Current(threading.local):
    recording: Recording | None = None


_CURRENT = _Current()


def is_recording() -> bool:
    """Return whether a recording is active on this thread."""
    return _CURRENT.recording is not None


def current_recording() -> Recording:
    """Return the recording that is active on this thread. There must be one."""
    assert _CURRENT.recording is not None
    return _CURRENT.recording


def tensor_of(source: LazyTensor) -> Tensor:
    """Return a tensor of the current recording with the values of `source`. Nothing is read."""
    return current_recording().tensor(View.of(Load(source), source.shape, source.dtype))


def view_of(tensor: Tensor) -> View:
    """Return the values of a tensor of the current recording."""
    return current_recording().view(tensor)


def converted(
    tensors: Iterable[LazyTensor], convert: Callable[[dict[str, Tensor]], Mapping[str, Tensor]]
) -> list[LazyTensor]:
    """Return what `convert` makes of `tensors`, by key. A window reads only what it needs."""
    with Recording().active():
        results = convert({source.key: tensor_of(source) for source in tensors})
        return [lazy_replay(key, Recipe(view_of(tensor))) for key, tensor in results.items()]


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())
