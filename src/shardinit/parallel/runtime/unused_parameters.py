"""Keep gradients right when ranks use different parts of a model, such as task heads or experts.

Inside a unit that is allowed. FSDP2 reduces only the gradients that a rank has, so it would add one
rank's gradient of one head to another rank's of another. So each rank sends zeros for what it did
not use, and at the end of backward the gradients that no rank had become `None` again.

Calling different units is not allowed: FSDP2 would gather half of each. The ranks compare a digest
of their calls, and raise.
"""

import functools
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from shardinit._torch import (
    FsdpGroup,
    assert_async,
    gradient_hooks,
    uncompiled,
    without_gradient_hooks,
)
from shardinit.model import named_modules

_DIFFERENT_UNITS = (  # CUDA prints at most 255 characters
    "The ranks called different FSDP2 units, or in another order, so their weights or gradients "
    "were mixed up. In sub_modules_to_wrap, an FSDP plan or fully_shard, make units only of "
    "modules that every rank calls."
)


@dataclass(eq=False)
class _Calls:
    """The units of one model that made collectives, as a digest of their names in order."""

    mesh: DeviceMesh  # all the data-parallel ranks
    digest: int = 0

    def add(self, name: str) -> None:
        self.digest = zlib.crc32(f"{name} ".encode(), self.digest)

    def compare(self, groups: Sequence[dist.ProcessGroup], flags: Sequence[bool] = ()) -> Tensor:
        """Raise if the ranks' digests differ, and return for each flag whether any rank set it.

        One small all-reduce for each group. The host does not wait for it.
        """
        digest, self.digest = self.digest, 0
        values = torch.ones(2 + len(flags), dtype=torch.int32, device=self.mesh.device_type)
        values[0].fill_(digest // 2)
        values[1].fill_(-(digest // 2))
        if not all(flags):
            values[2:].copy_(torch.tensor(flags, dtype=torch.int32, device="cpu"), True)
        for group in groups:
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
        assert_async(values[0] == -values[1], _DIFFERENT_UNITS)
        return values[2:]


@dataclass(eq=False)
class _Usage:
    """What this rank did with the parameters of one group, by index, since it was last synced."""

    name: str
    calls: _Calls
    used: set[int] = field(default_factory=set)
    zeroed: set[int] = field(default_factory=set)  # had no gradient until this rank sent zeros
    unhooked: set[int] = field(default_factory=set)  # reduced without calling the user's hooks
    is_pending: bool = False  # some rank may hold gradients that are not fully reduced


# By model and set of ranks, so that experts and the other units share one all-reduce.
_REDUCTIONS: weakref.WeakKeyDictionary[nn.Module, dict[frozenset[int], _Calls]] = (
    weakref.WeakKeyDictionary()
)


def is_watched(unit: nn.Module) -> bool:
    return any(group.note is not None for group in FsdpGroup.of(unit))


def watch_foreign_units(model: nn.Module, callers: Collection[int]) -> None:
    """Watch the units that the user or a library sharded, each on its own mesh.

    A unit whose ranks are not all among `callers` is left alone: the others would not answer.
    """
    by_mesh: dict[DeviceMesh, list[nn.Module]] = defaultdict(list)
    for unit in model.modules():
        if isinstance(unit, FSDPModule) and not is_watched(unit):
            meshes = [group.mesh for group in FsdpGroup.of(unit)]
            if meshes:  # torch 2.13 can put some parameters, such as experts, on a part of the mesh
                by_mesh[max(meshes, key=DeviceMesh.size)].append(unit)
    for mesh, units in by_mesh.items():
        if _ranks_of(mesh).issubset(callers):
            allow_unused_parameters(model, units, mesh)
            refuse_different_units(model, units, mesh)


def allow_unused_parameters(
    model: nn.Module, units: Collection[nn.Module], mesh: DeviceMesh
) -> None:
    """Give `units` the gradients of one process, whichever of their parameters each rank uses."""
    if mesh.size() == 1 or not units:
        return
    calls = _REDUCTIONS.setdefault(model, {}).setdefault(_ranks_of(mesh), _Calls(mesh))
    for unit, name in _names(model, units).items():
        for group in FsdpGroup.of(unit):
            if group.note is not None:  # `fully_shard([a, b])` gives two modules one group
                continue
            group.note = usage = _Usage(name, calls)
            group.around_reduction(functools.partial(_reduce, group, usage))
            group.after_backward(functools.partial(_finish, group, usage))


def refuse_different_units(
    model: nn.Module, units: Collection[nn.Module], mesh: DeviceMesh
) -> None:
    """Make each forward of `model` raise if the ranks of a shard group gathered different units."""
    inner = _names(model, set(units) - {model})
    if mesh.shape[-1] == 1 or len(inner) < 2:
        return
    calls = _Calls(mesh)
    for unit, name in inner.items():
        for group in FsdpGroup.of(unit):
            hook = functools.partial(_note_gather, calls, name, group)
            unit.register_forward_pre_hook(hook, prepend=True)
    model.register_forward_hook(functools.partial(_compare_gathers, calls))


def _ranks_of(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(mesh.mesh.flatten().tolist())


def _names(model: nn.Module, units: Collection[nn.Module]) -> dict[nn.Module, str]:
    wanted = set(units)
    return {module: name for name, module in named_modules(model) if module in wanted}


@uncompiled
def _note_gather(calls: _Calls, name: str, group: FsdpGroup, *_: object) -> None:
    if not group.is_gathered:
        calls.add(name)


@uncompiled
def _compare_gathers(calls: _Calls, *_: object) -> None:
    if calls.digest:  # a model that stays gathered may generate on each rank alone
        calls.compare([calls.mesh.get_group(calls.mesh.ndim - 1)])


def _reduce(group: FsdpGroup, usage: _Usage, reduce: Callable[[], None]) -> None:
    """Run FSDP2's `reduce`, with zeros for the gradients that this rank lacks."""
    present = group.with_gradients()
    usage.used |= present
    usage.is_pending |= bool(present) or group.is_in_backward
    if not (usage.is_pending and group.reduces):
        return reduce()
    parameters, added = group.parameters, group.add_zero_gradients()
    if present or added:
        usage.calls.add(usage.name)
    usage.zeroed |= {index for index in added if parameters[index].grad is None}
    usage.unhooked |= {index for index in added if gradient_hooks(parameters[index])}
    usage.is_pending = not group.reduces_over_replicas
    with without_gradient_hooks([parameters[index] for index in added]):  # they may step
        return reduce()


def _finish(group: FsdpGroup, usage: _Usage) -> None:
    """End a backward. The last group to finish acts for all, so there is one all-reduce."""
    watched = (other for other in group.under_same_root() if other.note is not None)
    if next(watched, group).note is not usage:
        return
    by_model: dict[_Calls, list[FsdpGroup]] = defaultdict(list)
    for other in (group, *watched):
        if other.reduces:
            by_model[other.note.calls].append(other)
    for calls, groups in by_model.items():
        _drop_unused(calls, groups)


def _drop_unused(calls: _Calls, groups: list[FsdpGroup]) -> None:
    """Take back the zeros that every rank sent, and run the held-back hooks for the others."""
    entries = [(g.note, i, p) for g in groups for i, p in enumerate(g.parameters)]
    flags = [index in usage.used or not p.requires_grad for usage, index, p in entries]
    anywhere = calls.compare(calls.mesh.get_all_groups(), flags)
    doubtful = [
        (place, usage, index, parameter)
        for place, (usage, index, parameter) in enumerate(entries)
        if not flags[place] and parameter.grad is not None
        if index in usage.zeroed or index in usage.unhooked
    ]
    is_used = anywhere.tolist() if doubtful else []  # only then does the host wait for the device
    for place, usage, index, parameter in doubtful:
        if is_used[place]:
            for hook in gradient_hooks(parameter).values():
                hook(parameter)
        elif index in usage.zeroed:
            parameter.grad = None
    for usage in (group.note for group in groups):
        usage.zeroed.clear()
        usage.unhooked.clear()
        if not usage.is_pending:
            usage.used.clear()
