"""Keep a tie through sharding that gives each module a new parameter, or raise.

`parallelize_module` shards an embedding and the head that shares its weight one after the other.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit.errors import RecordingError
from shardinit.messages import listed
from shardinit.model import Slot


class Tie:
    """Shared by the slots that held one deferred tensor, also after shards have replaced it."""

    def __init__(self) -> None:
        self._shards: list[DTensor] = []  # one for each layout

    def __reduce__(self) -> tuple[Any, ...]:
        return Tie, ()

    def rejoined(self, old: Tensor, new: Tensor) -> Tensor:
        """Return another slot's shard if it is like `new`, and otherwise `new`.

        Only the step from a whole parameter to its shard counts. Later ones may be meant to untie.
        """
        if isinstance(old, DTensor) or not (
            isinstance(new, DTensor) and isinstance(new, nn.Parameter)
        ):
            return new
        for shard in self._shards:
            if _traits(shard) == _traits(new):
                return shard
        self._shards.append(new)
        return new


def check_still_tied(found: Iterable[tuple[Slot, Tie]]) -> None:
    """Raise for parameters that were one tensor, and that would train apart after sharding."""
    parts: dict[Tie, dict[int, Slot]] = {}
    for slot, tie in found:
        if slot.kind == "parameter":
            parts.setdefault(tie, {}).setdefault(id(slot.tensor), slot)
    broken = [
        " and ".join(f"{slot.name} ({_layout(slot.tensor)})" for slot in slots.values())
        for slots in parts.values()
        if len(slots) > 1
        and any(isinstance(slot.tensor, DTensor) for slot in slots.values())
        and any(slot.tensor.requires_grad for slot in slots.values())
    ]
    if broken:
        raise RecordingError(
            f"Sharding has untied {listed(broken, '; ')}, so they would train apart. To keep a "
            "tie, give both modules one layout (RowwiseParallel for an embedding and "
            "ColwiseParallel for its head) or leave both out of the plan, and put them in one "
            "FSDP unit. To train them apart, untie them before you shard, as in "
            "head.weight = nn.Parameter(head.weight.detach().clone())."
        )


def _traits(shard: DTensor) -> tuple[object, ...]:
    return shard.device_mesh, shard.placements, shard.shape, shard.dtype, shard.requires_grad


def _layout(tensor: Tensor) -> str:
    return ", ".join(map(repr, tensor.placements)) if isinstance(tensor, DTensor) else "whole"
