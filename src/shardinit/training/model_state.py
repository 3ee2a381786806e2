"""What training changes in a model, and its saved weights do not tell.

Those have the first rank's buffers, no buffer outside the state dict, and no `requires_grad`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shardinit._torch import EXTRA_STATE_KEY, has_own_data, inner_tensors
from shardinit.errors import CheckpointError
from shardinit.exchange import has_plain_values
from shardinit.kernels import window_sum
from shardinit.layout import has_no_values, is_plain_shard, local_tensors
from shardinit.model import Slot, global_names, join, named_modules, registered_slots
from shardinit.training.encoding import SavedTensor, split_dims
from shardinit.training.sharded_parts import sharded_parts
from shardinit.training.states import Entry, SavedEntries, Sharing, State, in_new_memory
from shardinit.training.weights import WrongBaseError


class ModelState(State):
    """Each rank's own buffers, modules' extra state, and the parameters frozen or thawed."""

    depends_on_layout = True

    def __init__(self, stages: Sequence[nn.Module], *, is_alone: bool) -> None:
        self._stages, self._is_alone = stages, is_alone
        self._left_out = sharded_parts(stages).modules
        self._trained_at_first = {s.name: s.tensor.requires_grad for s in self._slots("parameter")}
        self._buffers_at_first: dict[str, tuple[Tensor, list[int]]] = {}
        self.start()

    def start(self) -> None:
        for slot in self._slots("buffer"):
            is_new = not (slot.is_persistent or slot.name in self._buffers_at_first)
            if is_new and _is_readable(slot.tensor):
                self._buffers_at_first[slot.name] = slot.tensor, _sums(slot.tensor)

    def entries(self) -> Mapping[str, Entry]:
        entries = {}
        for slot in self._slots("parameter"):
            trains = slot.tensor.requires_grad
            if trains != self._trained_at_first.get(slot.name, trains):
                entries[f"requires_grad/{slot.name}"] = Entry(trains)
            if sums := _quantised_sums(slot.tensor):
                entries[f"quantised/{slot.name}"] = Entry(sums, Sharing.ALWAYS_BY_RANK)
        for slot in self._slots("buffer"):
            if not slot.is_persistent and self._was_written_in_place(slot):
                entries[f"buffers/{slot.name}"] = Entry(slot.tensor, Sharing.ONCE_AND_BY_RANK)
            elif slot.is_persistent and not self._is_alone and _has_replicas(slot.tensor):
                local = _local_parts(slot.tensor)
                entries[f"replicas/{slot.name}"] = Entry(local, Sharing.NEVER_OR_BY_RANK)
        for path, module in self._with_extra_state():
            entries[path] = Entry(module.get_extra_state(), Sharing.ONCE_AND_BY_RANK)
        return entries

    def check(self, saved: SavedEntries) -> None:
        if lacking := [path for path, _ in self._with_extra_state() if path not in saved.paths()]:
            raise CheckpointError(
                f"The step has no {lacking[0]}. Build the model as the saved run did."
            )

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        self.start()
        if wrong := [
            slot.name
            for slot in self._slots("parameter")
            if saved.can_read(path := f"quantised/{slot.name}")
            and saved.peek(path) != _quantised_sums(slot.tensor)
        ]:
            raise WrongBaseError.of("The step", wrong)
        for slot in self._slots("buffer"):
            if saved.can_read(path := f"buffers/{slot.name}"):
                saved.read(path, _in_place, slot.tensor)
            if saved.can_read(path := f"replicas/{slot.name}"):
                saved.read(path, _in_place, _local_parts(slot.tensor))
        extra = [(module, saved.read(path)) for path, module in self._with_extra_state()]

        def load() -> None:
            for slot in self._slots("parameter"):
                if saved.can_read(path := f"requires_grad/{slot.name}"):
                    slot.tensor.requires_grad_(saved.read(path))
                elif slot.name in self._trained_at_first:  # a job may go back to before a thaw
                    slot.tensor.requires_grad_(self._trained_at_first[slot.name])
            for module, state in extra:
                module.set_extra_state(state)

        return load

    def _slots(self, kind: str) -> list[Slot]:
        slots = (slot for stage in self._stages for slot in registered_slots(stage))
        return [s for s in slots if s.kind == kind and s.module not in self._left_out]

    def _with_extra_state(self) -> Iterator[tuple[str, nn.Module]]:
        for stage in self._stages:
            renamed = global_names(stage)
            for name, module in dict(named_modules(stage)).items():
                if type(module).set_extra_state is not nn.Module.set_extra_state:
                    key = join(name, EXTRA_STATE_KEY)
                    yield f"extra_state/{renamed.get(key, key).rpartition('.')[0]}", module

    def _was_written_in_place(self, slot: Slot) -> bool:
        """A buffer that was replaced is a cache, which is right only with its module's numbers."""
        tensor, sums = self._buffers_at_first.get(slot.name, (None, None))
        return tensor is slot.tensor and _sums(slot.tensor) != sums


def _is_readable(tensor: Tensor) -> bool:
    return not has_no_values(tensor) and all(map(has_own_data, local_tensors(tensor)))


def _has_replicas(tensor: Tensor) -> bool:
    dims = split_dims(tensor)
    return (dims is None or None in dims or is_plain_shard(tensor)) and _is_readable(tensor)


def _local_parts(tensor: Tensor) -> list[Tensor]:
    """Return this rank's data, as tensors that are no shards."""
    return [tensor.detach()] if is_plain_shard(tensor) else list(local_tensors(tensor))


def _sums(tensor: Tensor) -> list[int]:
    return [window_sum(local.detach()) for local in local_tensors(tensor)]


def _quantised_sums(tensor: Tensor) -> list[int]:
    """Return the sums of the codes and scales in this rank's part, if it is quantised."""

    def parts(whole: Tensor) -> list[Tensor]:
        inner = inner_tensors(whole)
        return [leaf for each in inner for leaf in parts(each)] if inner else [whole]

    quantised = (local for local in local_tensors(tensor) if not has_plain_values(local))
    leaves = (leaf.detach() for local in quantised for leaf in parts(local))
    return sorted(window_sum(leaf) for leaf in leaves if has_own_data(leaf))


def _in_place(saved: SavedTensor, like: Any) -> Tensor:
    return like if isinstance(like, Tensor) else in_new_memory(saved)
