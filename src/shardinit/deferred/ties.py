"""Keep a tie through sharding that gives each module a new parameter, or raise.

`parallelize_module` shards an embedding and the head that shares its weight one after the other.
torchtitan first wraps each module's weight, or its slice of it, in a new plain parameter. Those
are joined only in `materialize`, since `fully_shard` raises if a tie is made while it runs.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import no_function_modes, parameter_dict
from shardinit.deferred.values import recipe_for
from shardinit.errors import RecordingError
from shardinit.layout import PlainShard, is_plain_shard
from shardinit.messages import listed
from shardinit.model import Slot, ties


class PartedShards(RecordingError):
    """Shards of one layout that belong to one tie. `materialize` joins them, and plans again."""

    def __init__(self, message: str, pairs: Sequence[tuple[Slot, Slot]] = ()) -> None:
        super().__init__(message)
        self.pairs = pairs


class Tie:
    """Shared by the slots that held one deferred tensor, also after shards have replaced it."""

    def __init__(self) -> None:
        self._shards: list[DTensor] = []  # one for each layout
        self.is_parted = False  # its slots got a parameter each, which `materialize` may join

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
        if _is_replicated(new):
            # FSDP2 may yet shard it along that axis. It must then reduce each use's gradient by
            # itself: the sum of a `Partial` one and one from `to_local` would weigh them wrongly.
            self.is_parted = True
            return new
        for shard in self._shards:
            if _traits(shard) == _traits(new):
                return shard
        self._shards.append(new)
        return new


def check_still_tied(found: Iterable[tuple[Slot, Tie]]) -> None:
    """Raise for parameters that were one tensor, and that would train apart after sharding."""
    parts: dict[Tie, list[Slot]] = {}
    for slot, tie in found:
        if slot.kind == "parameter":
            parts.setdefault(tie, []).append(slot)
    broken = {
        tie: slots
        for tie, slots in parts.items()
        if any(slot.tensor is not slots[0].tensor for slot in slots)
        and any(_placing(slot.tensor) for slot in slots)
        and any(slot.tensor.requires_grad for slot in slots)
    }
    if not broken:
        return
    refused = [slots for tie, slots in broken.items() if not (tie.is_parted and _are_equal(slots))]
    described = [
        " and ".join(f"{tied[0].name} ({_layout(tied[0].tensor)})" for tied in ties(slots))
        for slots in refused or broken.values()
    ]
    fault = f"Sharding has untied {listed(described, '; ')}, so they would train apart."
    if not refused:
        pairs = [(first, other) for first, *others in broken.values() for other in others]
        raise PartedShards(f"{fault} Call shardinit.materialize first, which joins them.", pairs)
    raise RecordingError(
        f"{fault} To keep a tie, give both modules one layout (RowwiseParallel for an embedding "
        "and ColwiseParallel for its head) or leave both out of the plan, and put them in one "
        "FSDP unit. To train them apart, untie them before you shard, as in "
        "head.weight = nn.Parameter(head.weight.detach().clone())."
    )


def check_no_new_ties(groups: Iterable[Sequence[Slot]], after: Mapping[str, Tensor]) -> None:
    """Raise if an `init` has tied parameters. `after` has the tensor that it left in each slot."""
    joined: dict[int, list[Slot]] = {}
    for tied in groups:
        if tied[0].kind == "parameter":
            joined.setdefault(id(after[tied[0].name]), []).extend(
                slot for slot in tied if slot.kind == "parameter"
            )
    pairs = [(first, s) for first, *rest in joined.values() for s in rest]
    if not (apart := [pair for pair in pairs if pair[0].tensor is not pair[1].tensor]):
        return
    unlike = [pair for pair in apart if not _are_like_shards(pair[0].tensor, pair[1].tensor)]
    first, other = (unlike or apart)[0]
    message = (
        f"The model's init ties {other.name} to {first.name}, but it may only write values, or "
        f"join shards of one layout in materialize. These are {_layout(other.tensor)} and "
        f"{_layout(first.tensor)}. Tie them before you shard and materialize the model, and give "
        "both modules one layout."
    )
    raise RecordingError(message) if unlike else PartedShards(message, pairs=apart)


@contextlib.contextmanager
def rejoining(pairs: Sequence[tuple[Slot, Slot]]) -> Iterator[None]:
    """Put each pair's first tensor in its second slot. Undo that, unless the tensor gets values."""
    try:
        for first, other in pairs:
            _put_unobserved(other, first.tensor)
        yield
    finally:
        for _, other in pairs:
            if other.get().is_meta:
                _put_unobserved(other, other.tensor)


def _put_unobserved(slot: Slot, tensor: Tensor) -> None:
    """Set a parameter, and let its module go on knowing which tie it was part of."""
    dict.__setitem__(parameter_dict(slot.module), slot.path, tensor)


def _are_equal(slots: Sequence[Slot]) -> bool:
    """Return whether these slots hold deferred shards of one layout, with the same values."""
    with no_function_modes():
        recipes = [recipe_for(slot.tensor) for slot in slots]
    digests = {recipe and recipe.digest() for recipe in recipes}
    are_alike = all(_are_like_shards(slots[0].tensor, slot.tensor) for slot in slots)
    return are_alike and len(digests) == 1 and None not in digests


def _is_replicated(shard: DTensor) -> bool:
    axes = zip(shard.placements, shard.device_mesh.shape, strict=True)
    return any(placement.is_replicate() and size > 1 for placement, size in axes)


def _are_like_shards(first: Tensor, second: Tensor) -> bool:
    return _placing(first) is not None and _traits(first) == _traits(second)


def _traits(shard: Tensor) -> tuple[object, ...]:
    return _placing(shard), shard.shape, shard.dtype, shard.requires_grad


def _placing(tensor: Tensor) -> object:
    """Return what says which part of the whole a shard is, or None for a whole tensor."""
    if isinstance(tensor, DTensor):
        return tensor.device_mesh, tensor.placements
    return PlainShard.of(tensor) if is_plain_shard(tensor) else None


def _layout(tensor: Tensor) -> str:
    if isinstance(tensor, DTensor):
        return ", ".join(map(repr, tensor.placements))
    return f"at {PlainShard.of(tensor).global_offsets}" if is_plain_shard(tensor) else "whole"
