"""Make sure that all ranks are about to shard one model in one way.

FSDP2 sends a unit's parameters in the order of their registration, without their names. So ranks
that differ either hang in the first step, or compute with each other's weights.
"""

import itertools
from collections.abc import Mapping

from torch import Tensor

from shardinit.errors import ConfigError, RecordingError
from shardinit.messages import listed
from shardinit.model import Slot
from shardinit.parallel.owners import Slots
from shardinit.ranks import Ranks

_KEY, _PARAMETER, _ORDER = "key ", "parameter ", "order"
_Disputes = Mapping[str, Mapping[str | None, int]]


def require_same_sharding(settings: Mapping[str, object], slots: Slots, ranks: Ranks) -> None:
    """Raise on every rank if they differ in a setting, a parameter or the parameters' order.

    Where all agree, it makes one small all-reduce on each group.
    """
    if not ranks.groups:
        return
    mine = {_KEY + key: repr(value) for key, value in settings.items()}
    mine |= {_PARAMETER + held[0].name: _describe(p, held) for p, held in slots.items()}
    mine[_ORDER] = "\n".join(held[0].name for held in slots.values())
    disputes = ranks.disagreements(mine)
    if keys := _differences(disputes, _KEY):
        raise ConfigError(
            f"The ranks have different configs:\n{keys}\nGive every rank the same one. For "
            "pipeline stages with their own configs, pass each stage's process_group."
        )
    if parameters := _differences(disputes, _PARAMETER):
        raise RecordingError(
            f"The ranks disagree on the model's parameters:\n{parameters}\nBuild the same model "
            "on every rank. For pipeline stages, pass each stage's process_group."
        )
    if orders := disputes.get(_ORDER):
        (one, rank), (other, other_rank) = itertools.islice(orders.items(), 2)
        pairs = zip(str(one).split("\n"), str(other).split("\n"), strict=True)
        name, other_name = next(pair for pair in pairs if pair[0] != pair[1])
        raise RecordingError(
            f"The ranks register their parameters in different orders: where rank {rank} has "
            f"{name}, rank {other_rank} has {other_name}. FSDP2 would mix them up. If the "
            "constructor loops over a set, loop over sorted(...) of it."
        )


def _describe(parameter: Tensor, held: list[Slot]) -> str:
    text = f"{parameter.dtype} {tuple(parameter.shape)}"
    text += "" if parameter.requires_grad else " frozen"
    return text + "".join(f" tied to {slot.name}" for slot in held[1:])


def _differences(disputes: _Disputes, kind: str) -> str:
    lines = (
        f"{key.removeprefix(kind)}: "
        + listed(f"rank {rank} has {value or 'none'}" for value, rank in holders.items())
        for key, holders in disputes.items()
        if key.startswith(kind)
    )
    return listed(lines, "\n")
