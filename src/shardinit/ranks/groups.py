"""Make process groups beside the user's. Only the ranks of a new group take part."""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from shardinit._torch import inheriting_timeout, naming_groups, without_splitting
from shardinit.ranks.collectives import Ranks
from shardinit.ranks.devices import backends_of

_SERIALS = [0]  # in the names of the groups that this process has made
_GLOO_GROUPS: weakref.WeakKeyDictionary[ProcessGroup, ProcessGroup] = weakref.WeakKeyDictionary()
# Under each default group, the groups that `as_one_group` has made, by their global ranks.
_SPANNING: weakref.WeakKeyDictionary[ProcessGroup, dict[tuple[int, ...], ProcessGroup]] = (
    weakref.WeakKeyDictionary()
)


def fresh_serial(ranks: Ranks) -> int:
    """Agree on a number that none of `ranks` has used in the label of a group."""
    highest = ranks.max(torch.tensor([_SERIALS[-1]], device="cpu"))
    _SERIALS.append(int(highest) + 1)
    return _SERIALS[-1]


def new_group(
    members: Sequence[int], label: str, like: ProcessGroup, backend: str | None
) -> ProcessGroup:
    """Return a group of global ranks with the timeout of `like`. A rank uses a `label` once."""
    name = f"shardinit.{label}.{members[0]}"
    with naming_groups(name), without_splitting(), inheriting_timeout(like):
        group: ProcessGroup = dist.new_group(
            list(members), backend=backend, use_local_synchronization=True
        )
    return group


def new_gloo_group(group: ProcessGroup) -> ProcessGroup:
    """Return a new gloo group with the ranks of `group`, as a background thread needs. Collective.

    A fake group has no peers to connect to, and gets another fake one.
    """
    backend = "fake" if dist.get_backend(group) == "fake" else "gloo"
    serial = fresh_serial(Ranks((group,)))
    return new_group(dist.get_process_group_ranks(group), f"{serial}.gloo", group, backend)


def through_host(ranks: Ranks) -> Ranks:
    """Return the same ranks, on groups that take CPU tensors. Collective.

    Use it for an all-to-all. On NCCL, that opens a connection to every peer, and each takes GPU
    memory for good. The gloo group beside such a group is made once, and kept for later calls.
    """
    for group in ranks.shared_groups():
        if "cpu" not in backends_of(group) and group not in _GLOO_GROUPS:
            _GLOO_GROUPS[group] = new_gloo_group(group)
    return Ranks(tuple(_GLOO_GROUPS.get(group, group) for group in ranks.shared_groups()))


def as_one_group(ranks: Ranks) -> Ranks:
    """Return the same ranks in one group, as an all-to-all among them needs. Collective.

    If no group has them all, a gloo group is made, and kept for later calls.
    """
    if len(ranks.groups) < 2:
        return ranks
    members = tuple(rank for rank, _ in ranks.gather(None))
    if not ranks.all_equal(members):
        raise ValueError(
            "The meshes overlap so that their ranks do not all reach each other. Pass "
            "process_group=, with every rank that calls."
        )
    world = dist.group.WORLD
    assert world is not None
    for group in (*ranks.groups, world):
        if group.size() == len(members):
            return Ranks((group,))
    if members not in (made := _SPANNING.setdefault(world, {})):
        made[members] = new_group(members, f"{fresh_serial(ranks)}.all", ranks.groups[0], "gloo")
    return Ranks((made[members],))
