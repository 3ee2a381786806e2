"""List the tensors that the ranks hold between them, and choose who gives each element."""

import functools
import io
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardinit._torch import flatten, has_own_data, inner_tensors
from shardinit.errors import CheckpointError, UninitializedError
from shardinit.exchange.numbering import renumbered_layers
from shardinit.exchange.plain_shards import HeldShard, share_out
from shardinit.exchange.replicas import Copy, check_replicas, different_tensors
from shardinit.layout import Layout, Piece, has_no_values, is_distributed, is_plain_shard, layout_of
from shardinit.messages import listed
from shardinit.model import PICKLED_SUFFIX, canonical_state_dict, is_extra_state
from shardinit.ranks import Ranks
from shardinit.sources import LazyTensor


class Listing(NamedTuple):
    """What a rank tells the others about one name in its state dict."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    first_name: str  # of those that the tensor is tied into
    is_plain: bool  # and not quantised or sparse
    is_compared: bool  # Buffers are not: running statistics rightly differ between replicas.
    ranks_per_copy: int
    stamp: bytes | None = None  # if it is deferred, that of its lazy tensor


@dataclass(frozen=True)
class Catalog:
    """The tensors of all ranks, and this rank's pieces. Each element is in one rank's piece."""

    listings: Mapping[str, Listing]  # the same on every rank
    pieces: Mapping[str, tuple[Piece, ...]]
    replicated: Mapping[str, int]  # the sizes of the parameters that have several copies
    copies: Sequence[Copy]  # this rank's parts of those copies
    deferred: Mapping[str, LazyTensor] = field(default_factory=dict)  # those this rank can compute
    serves: frozenset[str] = frozenset()  # those of them that it computes for ranks that cannot
    # A plain shard is compared window by window. This has the name behind each window's label.
    window_names: Mapping[str, str] = field(default_factory=dict)
    false_replicas: str | None = None  # why layers of one name are no copies, whatever their values

    def check_replicas(self, ranks: Ranks) -> None:
        """Raise on every rank if two copies of a parameter differ. Collective."""
        if self.false_replicas is not None:
            raise CheckpointError(self.false_replicas)
        check_replicas(self.copies, self.replicated, ranks)


_Listings = list[tuple[str, Listing]]  # a name comes once for each stage that has it


def catalog_of(
    model: nn.Module | Sequence[nn.Module],
    ranks: Ranks,
    members: frozenset[int],
    *,
    compare_replicas: bool = True,
    deferred: Mapping[int, LazyTensor] | None = None,
) -> Catalog:
    """Return the union of the state dicts of all ranks and stages. Collective.

    Where several hold a name, the lowest rank gives it, from its first stage that has it. `members`
    are the global ranks that take part. To compare replicas, each rank reads its own shards once.
    `deferred` gives the values of meta tensors, by their `id`.
    """
    deferred = deferred or {}
    lazy: dict[str, LazyTensor] = {}
    mine: _Listings = []
    given: dict[str, tuple[Layout, frozenset[int]]] = {}
    copies: list[Copy] = []
    shards: dict[str, list[HeldShard]] = {}
    with ranks.fail_together() as has_shards:
        in_mesh = functools.cache(lambda mesh: frozenset(mesh.mesh.flatten().tolist()))
        stages = [model] if isinstance(model, nn.Module) else model
        tensors = [item for stage in stages for item in _state_as_tensors(stage).items()]
        _check_values({name: tensor for name, tensor in tensors if id(tensor) not in deferred})
        first_names: dict[int, str] = {}
        seen: Counter[str] = Counter()
        outside = []
        for name, tensor in tensors:
            if (values := deferred.get(id(tensor))) is not None:
                first_name = first_names.setdefault(id(tensor), name)
                listing = Listing(values.shape, values.dtype, first_name, True, False, 1)
                mine.append((name, listing._replace(stamp=values.stamp)))
                lazy.setdefault(name, values)
                continue
            layout = layout_of(tensor)
            if not (holders := _holders(tensor, layout, in_mesh)) <= members:
                outside.append(name)
            if ranks.global_rank() not in holders:
                continue
            # Loading ties no extra state, so each name needs its own copy.
            first_name = name if is_extra_state(name) else first_names.setdefault(id(tensor), name)
            replica, count = _replica(tensor, layout)
            mine.append((name, _listing(tensor, layout, first_name, len(holders) // count)))
            if is_plain_shard(tensor):
                shards.setdefault(name, []).append(HeldShard(layout, mine[-1][1].is_compared))
                has_shards.is_set = True
                continue
            given.setdefault(name, (layout, holders))
            if mine[-1][1].is_compared:
                copies.append(Copy(name, (min(holders), replica, seen[name]), layout.pieces))
            seen[name] += 1
        if outside:
            raise ValueError(
                f"Ranks outside process_group hold parts of {listed(outside)}. Pass a group with "
                "every rank that holds part of the model, or leave process_group out."
            )
    listings, first_holders, replicated = _merged(mine, ranks)
    pieces = {
        name: layout.pieces
        for name, (layout, holders) in given.items()
        if layout.is_first_replica and first_holders[name] in holders
    }
    window_names: dict[str, str] = {}
    if has_shards.is_set:
        shares = share_out(shards, ranks)
        pieces |= shares.pieces
        copies += shares.copies
        replicated = {n: size for n, size in replicated.items() if n not in shares.pieces}
        replicated |= shares.replicated
        window_names = shares.names
    lazy = {name: each for name, each in lazy.items() if each.stamp == listings[name].stamp}
    serves = frozenset(name for name in lazy if first_holders[name] == ranks.global_rank())
    renumbered = renumbered_layers(stages, ranks)
    catalog = Catalog(listings, pieces, replicated, copies, lazy, serves, window_names, renumbered)
    if compare_replicas:
        catalog.check_replicas(ranks)
    return catalog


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
            f"The model has no values in {listed(empty)}. Call shardinit.materialize first."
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


def _replica(tensor: Tensor, layout: Layout) -> tuple[tuple[int, ...], int]:
    """Return which replica within its mesh this rank has a part of, and how many there are."""
    if not isinstance(tensor, DTensor):
        return (), 1
    mesh = tensor.device_mesh
    axes = [axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate()]
    place = mesh.get_coordinate() or ()
    replica = () if layout.is_first_replica else tuple(place[axis] for axis in axes)
    return replica, math.prod(map(mesh.size, axes))


def _listing(tensor: Tensor, layout: Layout, first_name: str, ranks_per_copy: int) -> Listing:
    is_plain = all(map(has_plain_values, (piece.tensor for piece in layout.pieces)))
    is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
    is_compared = is_weight and is_plain and tensor.dtype.itemsize > 1
    shape = layout.global_shape
    return Listing(shape, tensor.dtype, first_name, is_plain, is_compared, ranks_per_copy)


def _kind(listing: Listing) -> str:
    return f"{'' if listing.stamp is None else 'deferred '}{listing.shape} {listing.dtype}"


def _merged(
    mine: _Listings, ranks: Ranks
) -> tuple[dict[str, Listing], dict[str, int], dict[str, int]]:
    """Return the lists' union, each name's first rank, and the sizes of replicated parameters."""
    own: dict[str, Listing] = {}
    for name, listing in mine:
        own.setdefault(name, listing)
    firsts = ranks.merge(own)
    listings = {name: listing for name, (_, listing) in firsts.items()}
    first_holders = {name: rank for name, (rank, _) in firsts.items()}
    # Extra state may differ between replicas, as buffers do.
    others = {n: it for n, it in mine if _kind(it) != _kind(listings[n]) and not is_extra_state(n)}
    disputed = []
    for name, (rank, other) in ranks.merge(others).items():
        kinds = f"{_kind(listings[name])} and {_kind(other)}"
        disputed.append(f"{name} ({kinds} on ranks {first_holders[name]} and {rank})")
    if disputed:
        raise different_tensors(disputed)
    held, packed = Counter(n for n, _ in mine), {n for n, each in mine if not each.is_plain}
    counts = [(held[name], name in packed) for name in listings]
    totals = ranks.sum(torch.tensor(counts, dtype=torch.int64, device="cpu")).tolist()
    holders = {}
    for name, (count, is_packed) in zip(firsts, totals, strict=True):
        holders[name], listings[name] = count, listings[name]._replace(is_plain=not is_packed)
    replicated = {
        name: math.prod(listing.shape)
        for name, listing in listings.items()
        if listing.is_compared and listing.first_name == name
        if holders[name] > listing.ranks_per_copy
    }
    return listings, first_holders, replicated
