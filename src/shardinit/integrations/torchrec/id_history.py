"""The ids that a rank's ZCH tables have seen since their last eviction. No state dict has them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shardinit.integrations.torchrec import internals
from shardinit.integrations.torchrec.torchrec_internals import sorted_id_maps
from shardinit.training import Entry, SavedEntries, Sharing, State

_NUMBERS = {
    "iteration": internals.ITERATION,
    "last_eviction": internals.LAST_EVICTION,
    "capacity": internals.HISTORY_CAPACITY,
    "length": internals.HISTORY_LENGTH,
}
_EMPTY = {"iteration": -1, "last_eviction": -1, "capacity": -1, "length": 0}


class IdHistory(State):
    """Each rank's own. On another number of ranks it starts empty, as after TorchRec's load."""

    def __init__(self, stages: Sequence[nn.Module]) -> None:
        self._stages = stages

    def entries(self) -> Mapping[str, Entry]:
        entries = {}
        for path, module in sorted_id_maps(self._stages).items():
            history = {key: target.read(module) for key, target in _NUMBERS.items()}
            if history["capacity"] != -1:
                length, metadata = history["length"], internals.HISTORY_METADATA.read(module)
                history["ids"] = internals.HISTORY_IDS.read(module)[:length]
                history["metadata"] = {key: values[:length] for key, values in metadata.items()}
            entries[path] = Entry(history, Sharing.ALWAYS_BY_RANK)
        return entries

    def check(self, saved: SavedEntries) -> None:
        """Any step fits."""

    def restore(self, saved: SavedEntries) -> Callable[[], object]:
        histories = {
            module: saved.read(path) if saved.can_read(path) else _EMPTY
            for path, module in sorted_id_maps(self._stages).items()
        }

        def load() -> None:
            for module, history in histories.items():
                _install(module, history)

        return load


def _install(module: Any, history: Mapping[str, Any]) -> None:
    def padded(values: Tensor) -> Tensor:
        return nn.functional.pad(values, (0, history["capacity"] - len(values))).to(module.device)

    for key, target in _NUMBERS.items():
        setattr(module, target.name, history[key])
    if "ids" in history:
        setattr(module, internals.HISTORY_IDS.name, padded(history["ids"]))
        metadata = {key: padded(values) for key, values in history["metadata"].items()}
        internals.HISTORY_METADATA.read(module).update(metadata)
