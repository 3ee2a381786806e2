"""Find pipeline stages that each number their layers from 0, so that two layers share one name.

Ranks with the same parameters are replicas. Ranks with different ones may still share some, such as
a tied embedding. But they share a *numbered* layer only if something shows that their numbers are
those of the whole model.
"""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardinit.layout import PlainShard, is_plain_shard, kind_of
from shardinit.messages import listed
from shardinit.model import registered_slots
from shardinit.ranks import Ranks, identify

_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])|[0-9]+(?=\.)")  # layers.3 or layer_3
_IN_A_LIST = re.compile(r"(?<![^.])[0-9]+(?![^.])|(?<![0-9])0\.")  # fc1 and fc2 are no list


def renumbered_layers(stages: Sequence[nn.Module], ranks: Ranks) -> str | None:
    """Return an error's text, on every rank, if two stages number different layers alike.

    Collective. `stages` are this rank's. Where all ranks have one stage and the same parameters, it
    costs one small all-reduce.
    """
    if len(stages) == 1 and not ranks.shared_groups():
        return None
    mine = {identify(names := _local_names(stage)): names for stage in stages}
    if ranks.is_fake or (ranks.all_equal(sorted(mine)) and len(mine) == 1):
        return None
    own, peers = ranks.global_rank(), _peers(stages)
    parts = ranks.merge(mine)
    found = (
        _message(own, rank, shared)
        for rank, theirs in parts.values()
        if rank == own or rank not in peers
        for names in mine.values()
        if (shared := _in_doubt(set(names), set(theirs)))
    )
    message = next(found, None)
    for _, text in ranks.merge({0: message} if message else {}).values():
        return text
    return _repeated_stage(stages, {key: names for key, (_, names) in parts.items()}, ranks)


def _repeated_stage(
    stages: Sequence[nn.Module], parts: Mapping[int, list[str]], ranks: Ranks
) -> str | None:
    """Return an error's text if a part with layers has more copies than another part. Collective.

    Replicas repeat every part. A pipeline whose ends have no layers repeats only its middle.
    """
    lists = {key: _numbers_by_list(names) for key, names in parts.items() if names}
    owners = Counter(prefix for each in lists.values() for prefix in each)
    unproven = {
        key: [name for name in parts[key] if _IN_A_LIST.search(name)]
        for key, each in lists.items()
        if any("0" in numbers for numbers in each.values()) and all(owners[p] == 1 for p in each)
    }
    if not unproven or len(lists) < 2:
        return None
    own = ranks.global_rank()
    held = [
        (identify(_local_names(stage)), min({own, *_peers([stage])}), _windows(stage))
        for stage in stages
    ]
    # Ranks that share a mesh, or that have other windows, are one copy between them.
    copies: dict[tuple[int, int], list[int]] = {}
    for rank, theirs in ranks.gather(held):
        for key, first, windows in theirs:
            if key in lists and rank == first:
                copies.setdefault((key, windows), []).append(rank)
    fewest = min(map(len, copies.values()), default=0)
    for (key, _), holders in copies.items():
        if key in unproven and len(holders) > fewest:
            return _message(holders[0], holders[fewest], unproven[key], "may hold")
    return None


def _windows(stage: nn.Module) -> int:
    return identify([PlainShard.of(each) for each in stage.parameters() if is_plain_shard(each)])


def _local_names(stage: nn.Module) -> list[str]:
    """Return the names of the parameters, except those whose framework gives a global one."""
    found = registered_slots(stage)
    return sorted({s.local_name for s in found if s.kind == "parameter" and not s.global_name})


def _peers(stages: Sequence[nn.Module]) -> set[int]:
    """Return the ranks that share a mesh or DDP with this one, and so are of the same stage."""
    modules = [module for stage in stages for module in stage.modules()]
    ddp = [m.process_group for m in modules if isinstance(m, nn.parallel.DistributedDataParallel)]
    parameters = (parameter for stage in stages for parameter in stage.parameters())
    spreads = [kind.spread_over(each) for each in parameters if (kind := kind_of(each))]
    peers: set[int] = set()
    for spread in {id(each): each for each in [*ddp, *spreads]}.values():
        if isinstance(spread, DeviceMesh):
            peers.update(spread.mesh.flatten().tolist())
        elif isinstance(spread, dist.ProcessGroup):
            peers.update(dist.get_process_group_ranks(spread))
    return peers


def _in_doubt(ours: set[str], theirs: set[str]) -> list[str]:
    """Return the numbered names of both stages, unless they are known to be the same layers."""
    shared = sorted(filter(_IN_A_LIST.search, ours & theirs)) if ours != theirs else []
    if not shared:
        return []
    numbers, others = _numbers_by_list(ours), _numbers_by_list(theirs)
    divided = {
        each
        for each in numbers.keys() & others.keys()
        if not numbers[each] & others[each] and _is_list(each, numbers[each] | others[each])
    }
    if any(not _NUMBER.search(each) for each in divided):  # layers 0 and 1 here, 2 and 3 there
        return []
    # The ranks of one stage may hold different experts of the same layers.
    differing = ({each for each, _ in _places(name)} for name in ours ^ theirs)
    return shared if any(map(divided.isdisjoint, differing)) else []


def _is_list(prefix: str, numbers: Collection[str]) -> bool:
    return prefix[-1:] in ("", ".") or "0" in numbers


def _numbers_by_list(names: Iterable[str]) -> dict[str, set[str]]:
    numbers: dict[str, set[str]] = {}
    for name in names:
        for prefix, number in _places(name):
            numbers.setdefault(prefix, set()).add(number)
    return numbers


@functools.lru_cache(maxsize=2**14)
def _places(name: str) -> tuple[tuple[str, str], ...]:
    """Return each number in `name`, with what comes before it."""
    return tuple((name[: found.start()], found[0]) for found in _NUMBER.finditer(name))


def _message(rank: int, other: int, shared: Collection[str], hold: str = "hold") -> str:
    first, second = sorted([rank, other])
    who = f"Two stages of rank {rank}" if rank == other else f"Ranks {first} and {second}"
    return (
        f"{who} {hold} different parts of the model, but both have {listed(shared)}. Stages "
        "that each number their layers from 0 would be taken for copies.\n"
        "Give each layer its number in the whole model, as in nn.ModuleDict({str(n): Layer() for "
        "n in own_layers}). If these are copies, give those ranks the same parameters, and one "
        "mesh or DDP."
    )
