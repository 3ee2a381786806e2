"""Give all replicas of a live tensor the first rank's values, as DDP does when it starts.

Deferred tensors need none of this, since their recipes are compared. Live ones may come from each
rank's own generator. The ranks compare checksums, and send only the tensors that differ.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from shardinit._torch import (
    fsdp_mesh,
    inner_tensors,
    is_meta,
    is_strided,
    is_wrapper,
    local_tensor,
    no_subclass_functions,
    own_class,
)
from shardinit.checks import window_sum
from shardinit.dtypes import as_bits
from shardinit.errors import RecordingError
from shardinit.exchange import Sent, broadcast_, buffer_for
from shardinit.messages import listed
from shardinit.model import Slot, named_modules, own_slots, parents, registered_slots, ties
from shardinit.ranks import Ranks


class Replica(NamedTuple):
    """A live tensor, and the groups whose ranks hold copies of this rank's part of it."""

    name: str
    tensor: Tensor
    groups: Sequence[ProcessGroup]


class _Part(NamedTuple):
    """What ranks must have in common to be copies of each other."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    shard: tuple[int, ...]  # a DTensor's index on each mesh axis that splits it
    can_copy: bool  # not if it is sparse, or keeps scales where no copy reaches them


def unsharded_replicas(model: nn.Module, data_parallel: Ranks) -> list[Replica]:
    """Return the live parameters and buffers outside FSDP2's units, as `data_parallel` copies."""
    units = {name for name, module in named_modules(model) if isinstance(module, FSDPModule)}
    return [
        Replica(slot.name, slot.tensor, data_parallel.groups)
        for slot in _live_slots(model)
        if units.isdisjoint((slot.module_name, *parents(slot.module_name)))
    ]


def sharded_replicas(model: nn.Module, ranks: Ranks) -> list[Replica]:
    """Return the live DTensors with `Replicate` axes, and the live buffers of FSDP2's units.

    A plain parameter may be this rank's own part, as in Megatron, and so may the buffers beside it.
    """
    found = _live_slots(model) if ranks.groups else []
    units = fsdp_units(model) if found else {}
    replicas = [Replica(slot.name, slot.tensor, _replica_groups(slot, units)) for slot in found]
    return [replica for replica in replicas if any(group.size() > 1 for group in replica.groups)]


def fsdp_units(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in named_modules(model) if isinstance(m, FSDPModule)}


def replica_mesh(slot: Slot, units: Mapping[str, nn.Module]) -> DeviceMesh | None:
    """Return the mesh of the unit around a tensor, unless its module has a plain parameter."""
    parameters = (s.tensor for s in own_slots(slot.module) if s.kind == "parameter")
    if not all(isinstance(parameter, DTensor) for parameter in parameters):
        return None
    around = (units[n] for n in (slot.module_name, *parents(slot.module_name)) if n in units)
    return next((mesh for mesh in map(fsdp_mesh, around) if mesh is not None), None)


def take_first_replica_(replicas: Sequence[Replica], ranks: Ranks) -> None:
    """Overwrite each tensor with the first rank's, on one group of `ranks` after the other.

    Every rank calls it, even with no `replicas`. It makes one small all-reduce on each group.
    Where ranks differ, it adds a few small collectives, and a broadcast for each 32 MiB to send.
    """
    with torch.inference_mode(), no_subclass_functions():  # that mode may write to any tensor
        for group in ranks.groups:
            if group.size() > 1:
                parts = (_parts(r.name, r.tensor) for r in replicas if group in r.groups)
                held = {part: values for pairs in parts for part, values in pairs}
                _take_first_(held, Ranks((group,), ranks.device))


def _live_slots(model: nn.Module) -> list[Slot]:
    with no_subclass_functions():
        live = [slot for slot in registered_slots(model) if not is_meta(slot.tensor)]
    return [first for first, *_ in ties(live) if not is_lazy(first.tensor)]


def _replica_groups(slot: Slot, units: Mapping[str, nn.Module]) -> Sequence[ProcessGroup]:
    if isinstance(tensor := slot.tensor, DTensor):
        mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
        if mesh.get_coordinate() is None:
            return ()
        return [mesh.get_group(axis) for axis, placement in placements if placement.is_replicate()]
    unit_mesh = replica_mesh(slot, units)
    return () if unit_mesh is None else unit_mesh.get_all_groups()


def _parts(
    name: str, tensor: Tensor, shard: tuple[int, ...] = ()
) -> Iterator[tuple[_Part, Tensor]]:
    """Yield the plain tensors in which `tensor` keeps this rank's values, as integers."""
    if isinstance(tensor, DTensor):
        axes = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=False)
        shard = tuple(index for index, placement in axes if not placement.is_replicate())
        yield from _parts(name, local_tensor(tensor), shard)
    elif is_wrapper(tensor):
        for number, inner in enumerate(inner_tensors(tensor)):
            yield from _parts(f"{name}.{number}", inner, shard)
    elif not is_strided(tensor) or tensor.is_neg():  # only its checksums are compared
        sums = [window_sum(each) % 2**63 for each in _components(tensor.detach())]
        yield _Part(name, (), tensor.dtype, shard, False), torch.tensor(sums, device="cpu")
    elif tensor.numel():
        stored = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # if expanded
        values = as_bits(stored[once])
        can_copy = own_class(tensor).to is Tensor.to or tensor.is_floating_point()
        yield _Part(name, tuple(values.shape), tensor.dtype, shard, can_copy), values


def _components(tensor: Tensor) -> list[Tensor]:
    """Return plain tensors that together say what a sparse, quantised or nested tensor holds."""
    if is_strided(tensor):  # with its sign bit set, as after `conj().imag`
        return [tensor]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_mkldnn:
        return [tensor.to_dense()]
    entries = tensor.to_sparse_coo().coalesce()
    return [entries.indices(), entries.values()]


def _take_first_(held: Mapping[_Part, Tensor], ranks: Ranks) -> None:
    """Overwrite each part with the first rank's, unless that lacks it or has another shape."""
    with ranks.fail_together() as shared:
        shared.compare(mine := {part: window_sum(values) for part, values in held.items()})
    if not shared.differs:
        return
    first = ranks.first_object(mine)
    if not first:
        return
    differs = [mine.get(part, checksum) != checksum for part, checksum in first.items()]
    anywhere = ranks.max(torch.tensor(differs, dtype=torch.int64, device="cpu")).tolist()
    sent = list(itertools.compress(first, anywhere))
    if refused := [part.name for part in sent if not part.can_copy]:
        raise RecordingError(
            f"The ranks have different values in {listed(refused)}, which are quantised, sparse or "
            "nested, and cannot be copied from the first rank. Call torch.manual_seed with one "
            "seed on all ranks before you build them. If they are meant to differ, keep them in "
            "plain attributes, not in buffers."
        )
    (group,) = ranks.groups
    tensors = [Sent(part.shape, part.dtype, held.get(part)) for part in sent]
    with ranks.fail_together():
        buffer = buffer_for(tensors, ranks.device_for(group))
    error = broadcast_(tensors, group, 0, buffer)
    with ranks.fail_together():
        if error is not None:
            raise error
