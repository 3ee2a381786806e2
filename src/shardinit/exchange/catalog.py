"""List the tensors that the ranks hold between them, and choose who gives each element."""

import functools
import io
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardinit._torch import flatten, has_own_data, inner_tensors
from shardinit.errors import CheckpointError, UninitializedError
from shardinit.layout import Layout, Piece, has_no_values, is_distributed, layout_of
from shardinit.messages import listed
from shardinit.model import PICKLED_SUFFIX, canonical_state_dict, is_extra_state
from shardinit.ranks import Ranks, identify

_SAMPLES = 16
_MAX_DRIFT = 0.01  # copies that are trained apart, on equal gradients, still differ by rounding


class _Sample(NamedTuple):
    """Some values of a parameter's first piece, by which replicas are compared."""

    local_shape: tuple[int, ...]
    values: list[float]


class Listing(NamedTuple):
    """What a rank tells the others about one name in its state dict."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    first_name: str  # of those that the tensor is tied into
    sample: _Sample | None


@dataclass(frozen=True)
class Catalog:
    """The tensors of all ranks, and this rank's pieces. Each element is in one rank's piece."""

    listings: Mapping[str, Listing]  # the same on every rank
    pieces: Mapping[str, tuple[Piece, ...]]


def catalog_of(model: nn.Module, ranks: Ranks, members: frozenset[int]) -> Catalog:
    """Return the union of the ranks' state dicts, as pipeline stages need. Collective.

    Where several ranks or meshes hold a name, the one with the lowest rank gives it. `members` are
    the global ranks that take part.
    """
    with ranks.fail_together():
        tensors = _state_as_tensors(model)
        _check_values(tensors)
        layouts = {name: layout_of(tensor) for name, tensor in tensors.items()}
        in_mesh = functools.cache(lambda mesh: frozenset(mesh.mesh.flatten().tolist()))
        holders = {name: _holders(tensors[name], layouts[name], in_mesh) for name in tensors}
        if outside := [name for name in tensors if not holders[name] <= members]:
            raise ValueError(
                f"Ranks outside process_group hold parts of {listed(outside)}. Pass a group with "
                "every rank that holds part of the model, or leave process_group out."
            )
        mine: dict[str, Listing] = {}
        first_names: dict[int, str] = {}
        for name, tensor in tensors.items():
            if ranks.global_rank() in holders[name]:
                sample = _sample(tensor, layouts[name]) if len(members) > 1 else None
                # Loading ties no extra state, so each name needs its own copy.
                first_name = (
                    name if is_extra_state(name) else first_names.setdefault(id(tensor), name)
                )
                mine[name] = Listing(layouts[name].global_shape, tensor.dtype, first_name, sample)
    listings, first_holders = _merged(_distinct(mine, ranks))
    pieces = {
        name: layouts[name].pieces
        for name in mine
        if layouts[name].is_first_replica and first_holders[name] in holders[name]
    }
    return Catalog(listings, pieces)


def has_plain_values(tensor: Tensor) -> bool:
    """Return whether `tensor` is plain, or only wraps such values, as in float8 training."""
    return has_own_data(tensor) or any(
        (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) and has_plain_values(inner)
        for inner in inner_tensors(tensor)
    )


def _state_as_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict, with extra state that is no tensor as the bytes of its pickle."""
    tensors = {}
    for name, value in canonical_state_dict(model).items():
        if isinstance(value, Tensor):
            tensors[name] = value
        elif value is not None and is_extra_state(name):
            tensors[name + PICKLED_SUFFIX] = _pickled(value)
    return tensors


def _pickled(value: object) -> Tensor:
    """Return what `torch.save` writes, or no bytes if a pickle cannot hold all of `value`."""
    nothing, stream = torch.empty(0, dtype=torch.uint8, device="cpu"), io.BytesIO()
    if any(isinstance(leaf, Tensor) and is_distributed(leaf) for leaf in flatten(value)[0]):
        return nothing
    try:
        torch.save(value, stream)
    except Exception:  # pickling can raise anything, and must not cost the weights
        return nothing
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _check_values(tensors: Mapping[str, Tensor]) -> None:
    if empty := [name for name, tensor in tensors.items() if has_no_values(tensor)]:
        raise UninitializedError(
            f"The model has no values to save in {listed(empty)}. Call shardinit.materialize first."
        )
    if partitioned := [name for name, tensor in tensors.items() if hasattr(tensor, "ds_id")]:
        raise CheckpointError(
            f"DeepSpeed keeps the values of {listed(partitioned)} outside the model. Save it with "
            "the engine's save_16bit_model or save_checkpoint."
        )


def _holders(
    tensor: Tensor, layout: Layout, in_mesh: Callable[[DeviceMesh], frozenset[int]]
) -> frozenset[int]:
    """Return the global ranks that share this tensor. A plain tensor has only this rank."""
    if isinstance(tensor, DTensor):
        return in_mesh(tensor.device_mesh)
    shared = (rank for group in layout.ranks.groups for rank in dist.get_process_group_ranks(group))
    return frozenset([Ranks.global_rank(), *shared])


def _sample(tensor: Tensor, layout: Layout) -> _Sample | None:
    """Sample a parameter. Buffers get None: running statistics rightly differ between replicas."""
    first = next((p.tensor for p in layout.pieces if not any(p.window.offsets)), None)
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    if first is None or not (is_weight and layout.is_first_replica):
        return None
    if not has_own_data(first) or first.itemsize < 2:
        return None
    steps = torch.arange(_SAMPLES, device=first.device)
    diagonal = tuple(steps * size // _SAMPLES for size in first.shape)
    return _Sample(tuple(first.shape), first[diagonal].reshape(-1).tolist())


def _distinct(mine: dict[str, Listing], ranks: Ranks) -> list[tuple[int, dict[str, Listing]]]:
    """Gather each distinct list from the first rank that has it. Repeats would take memory."""
    firsts: dict[int, int] = {}
    for rank, digest in ranks.gather(identify(mine)):
        firsts.setdefault(digest, rank)
    return ranks.gather(mine if ranks.global_rank() in firsts.values() else {})


def _merged(
    lists: list[tuple[int, dict[str, Listing]]],
) -> tuple[dict[str, Listing], dict[str, int]]:
    """Return the union of the lists, and the first rank that holds each name."""
    listings: dict[str, Listing] = {}
    first_holders: dict[str, int] = {}
    disputed: dict[str, str] = {}
    for rank, theirs in lists:
        for name, listing in theirs.items():
            first = first_holders.setdefault(name, rank)
            known = listings.setdefault(name, listing)
            if is_extra_state(name):  # it may differ between replicas, as buffers do
                continue
            if difference := _difference(known, listing):
                disputed.setdefault(name, f"{name} ({difference} on ranks {first} and {rank})")
            elif known.sample is None:
                listings[name] = known._replace(sample=listing.sample)
    if disputed:
        raise CheckpointError(
            f"The ranks hold different tensors under one name: {listed(disputed.values())}.\n"
            "Give each pipeline stage its names from the whole model, and make shards DTensors. "
            "To save a model of each rank's own, pass a process_group of that rank alone."
        )
    return listings, first_holders


def _difference(a: Listing, b: Listing) -> str | None:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return f"{a.shape} {a.dtype} and {b.shape} {b.dtype}"
    if a.sample and b.sample and a.sample.local_shape == b.sample.local_shape:
        ours, theirs = a.sample.values, b.sample.values
        if math.dist(ours, theirs) > _MAX_DRIFT * max(math.hypot(*ours), math.hypot(*theirs)):
            return "other values"
    return None
