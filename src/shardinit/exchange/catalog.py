"""List the tensors that the ranks hold between them, and choose who gives each element."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardinit._torch import has_own_data, inner_tensors
from shardinit.errors import CheckpointError, UninitializedError
from shardinit.layout import Layout, Piece, has_no_values, layout_of
from shardinit.messages import listed
from shardinit.model import state_dict_tensors
from shardinit.ranks import Ranks, identify

_SAMPLES = 16
_MAX_DRIFT = 0.01  # copies that are trained apart, on equal gradients, still differ by rounding


class Listing(NamedTuple):
    """What a rank tells the others about one name in its state dict."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    first_name: str  # of those that the tensor is tied into
    sample: (
        tuple[tuple[int, ...], list[float]] | None
    )  # the shape and some values of its first piece


@dataclass(frozen=True)
class Catalog:
    """Over all ranks, `pieces` hold each element of each name once."""

    listings: Mapping[str, Listing]  # the same on every rank
    pieces: Mapping[str, tuple[Piece, ...]]


def catalog_of(model: nn.Module, ranks: Ranks, members: frozenset[int]) -> Catalog:
    """The union of the ranks' state dicts, as pipeline stages need. Collective.

    Where several ranks or meshes hold a name, the one with the lowest rank gives it.
    """
    with ranks.fail_together():
        tensors = state_dict_tensors(model, extra_state=True)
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
                first_name = first_names.setdefault(id(tensor), name)
                mine[name] = Listing(layouts[name].global_shape, tensor.dtype, first_name, sample)
    listings, first_holders = _merged(_distinct(mine, ranks))
    pieces = {
        name: layouts[name].pieces
        for name in mine
        if layouts[name].is_first_replica and first_holders[name] in holders[name]
    }
    return Catalog(listings, pieces)


def has_plain_values(tensor: Tensor) -> bool:
    """Also true of a wrapper around values of its own dtype, as float8 training puts on weights."""
    return has_own_data(tensor) or any(
        (inner.shape, inner.dtype) == (tensor.shape, tensor.dtype) and has_plain_values(inner)
        for inner in inner_tensors(tensor)
    )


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
    """The global ranks that this very tensor is spread over."""
    if isinstance(tensor, DTensor):
        return in_mesh(tensor.device_mesh)
    shared = (rank for group in layout.ranks.groups for rank in dist.get_process_group_ranks(group))
    return frozenset([Ranks.global_rank(), *shared])


def _sample(tensor: Tensor, layout: Layout) -> tuple[tuple[int, ...], list[float]] | None:
    """Buffers have none, since running statistics rightly differ between replicas."""
    first = next((p.tensor for p in layout.pieces if not any(p.window.offsets)), None)
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    if first is None or not (is_weight and layout.is_first_replica):
        return None
    if not has_own_data(first) or first.itemsize < 2:
        return None
    steps = torch.arange(_SAMPLES, device=first.device)
    diagonal = tuple(steps * size // _SAMPLES for size in first.shape)
    return tuple(first.shape), first[diagonal].reshape(-1).tolist()


def _distinct(mine: dict[str, Listing], ranks: Ranks) -> list[tuple[int, dict[str, Listing]]]:
    """Each different list, with the first rank that has it. The others' would only take memory."""
    firsts: dict[int, int] = {}
    for rank, digest in ranks.gather(identify(mine)):
        firsts.setdefault(digest, rank)
    return ranks.gather(mine if ranks.global_rank() in firsts.values() else {})


def _merged(
    lists: list[tuple[int, dict[str, Listing]]],
) -> tuple[dict[str, Listing], dict[str, int]]:
    listings: dict[str, Listing] = {}
    first_holders: dict[str, int] = {}
    disputed: dict[str, str] = {}
    for rank, theirs in lists:
        for name, listing in theirs.items():
            first = first_holders.setdefault(name, rank)
            known = listings.setdefault(name, listing)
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
    if a.sample and b.sample and a.sample[0] == b.sample[0]:
        ours, theirs = a.sample[1], b.sample[1]
        if math.dist(ours, theirs) > _MAX_DRIFT * max(math.hypot(*ours), math.hypot(*theirs)):
            return "other values"
    return None
