"""The ranks that save a model together, and their agreement on the arguments."""

from collections.abc import Mapping

import torch.distributed as dist
from torch.distributed import ProcessGroup

from shardinit.errors import CheckpointError
from shardinit.layout import ranks_of
from shardinit.messages import listed
from shardinit.ranks import Ranks


def saving_ranks(process_group: ProcessGroup | None) -> Ranks:
    """Return the ranks of `process_group`: by default all, or this one if there are no others."""
    is_default = process_group is None and dist.is_initialized()
    return ranks_of([], [dist.group.WORLD if is_default else process_group])


def members_of(ranks: Ranks) -> list[int]:
    """Return the global ranks in the one group of `ranks`, in order. No collectives."""
    if not ranks.groups:
        return [ranks.global_rank()]
    return sorted(dist.get_process_group_ranks(ranks.groups[0]))


def check_same_arguments(arguments: Mapping[str, object], ranks: Ranks) -> None:
    """Raise on every rank if they passed different `arguments`."""
    for name, values in ranks.disagreements(arguments).items():
        shown = listed(f"rank {rank} has {value}" for value, rank in values.items())
        raise CheckpointError(
            f"The ranks disagree on {name}: {shown}. Pass the same on every rank. If some ranks "
            "save a model of their own, pass them as process_group."
        )
