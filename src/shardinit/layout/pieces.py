"""A tensor's local data as windows of its global shape, for each kind of sharded tensor."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardinit._torch import ShardedTensor, group_of, local_tensor
from shardinit.layout.chunking import Chunk
from shardinit.layout.splits import runs_held, splits_by_dim
from shardinit.ranks import Ranks
from shardinit.stream import Window


@dataclass(frozen=True, eq=False)
class Piece:
    """A plain, detached view of live local data, and the window that it holds."""

    tensor: Tensor
    window: Window

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that cuts this piece out of the global tensor."""
        return Chunk(self.window.offsets, tuple(self.tensor.shape)).slices


@dataclass(frozen=True, eq=False)
class Layout:
    """What this rank holds of one tensor. No piece is empty, and there may be none.

    Over all `ranks`, the pieces of those with `is_first_replica` hold each element once.
    """

    global_shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    is_first_replica: bool
    _tensor: Tensor = field(repr=False)

    @property
    def ranks(self) -> Ranks:
        """Looked up on demand: most callers never need it, and `torch.compile` cannot trace it."""
        return ranks_of([self._tensor])


class ShardedKind(NamedTuple):
    """How to read one class of sharded tensor. `SHARDED_KINDS` has an entry for each."""

    layout: Callable[[Any], Layout]
    local_tensors: Callable[[Any], Sequence[Tensor]]
    spread_over: Callable[[Any], DeviceMesh | ProcessGroup]


def is_distributed(tensor: Tensor) -> bool:
    return isinstance(tensor, tuple(SHARDED_KINDS))


def local_tensors(tensor: Tensor) -> Sequence[Tensor]:
    """The tensors that hold this rank's data. Unlike `layout_of`, it takes any placement."""
    return kind.local_tensors(tensor) if (kind := _kind_of(tensor)) else [tensor]


def has_no_values(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or any(local.is_meta for local in local_tensors(tensor))


def ranks_of(tensors: Iterable[Tensor], more: Iterable[ProcessGroup | None] = ()) -> Ranks:
    """The ranks that share any of `tensors` with this one, and those of some `more` groups."""
    more = [group for group in more if group is not None]
    if not all(isinstance(group, ProcessGroup) for group in more):
        raise TypeError("process_group must be a process group that this rank belongs to.")
    spreads = [kind.spread_over(tensor) for tensor in tensors if (kind := _kind_of(tensor))]
    groups: list[ProcessGroup | None] = []
    for spread in {id(spread): spread for spread in spreads}.values():
        if not isinstance(spread, DeviceMesh):
            groups.append(spread)
        elif spread.get_coordinate() is not None:
            groups += spread.get_all_groups()
    # Torch gives a rank outside a group a number in its place.
    return Ranks(tuple(g for g in dict.fromkeys([*groups, *more]) if isinstance(g, ProcessGroup)))


def layout_of(tensor: Tensor, window: Window | None = None) -> Layout:
    """The layout of a plain or sharded tensor. No collectives, no host syncs."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}.")
    if window is not None and is_distributed(tensor):
        raise ValueError(
            f"window is for plain tensors: a {type(tensor).__name__} knows its own windows. "
            "Leave window out."
        )
    return kind.layout(tensor) if (kind := _kind_of(tensor)) else _plain_layout(tensor, window)


def _kind_of(tensor: Tensor) -> ShardedKind | None:
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return None
    for cls, kind in SHARDED_KINDS.items():
        if isinstance(tensor, cls):
            return kind
    return None


def _plain_layout(tensor: Tensor, window: Window | None) -> Layout:
    shape = tuple(tensor.shape)
    if window is None:
        window = Window(shape, (0,) * len(shape))
    else:
        _check_fit(shape, window)
    pieces = (Piece(tensor.detach(), window),) if all(shape) else ()
    return Layout(window.global_shape, pieces, True, tensor)


def _check_fit(shape: tuple[int, ...], window: Window) -> None:
    if not isinstance(window, Window):
        raise TypeError(f"window must be a shardinit.Window, not {type(window).__name__}.")
    problem = f"window does not fit: a tensor of shape {shape} at offsets {window.offsets}"
    if len(shape) != len(window.global_shape):
        raise ValueError(f"{problem} needs as many dims as global shape {window.global_shape}.")
    for dim, (size, offset) in enumerate(zip(shape, window.offsets, strict=True)):
        if offset + size > window.global_shape[dim]:
            raise ValueError(f"{problem} leaves global shape {window.global_shape} in dim {dim}.")


def _sharded_tensor_layout(tensor: ShardedTensor) -> Layout:
    shards = tensor.local_shards()
    for shard in shards:
        _check_local_shape(shard.tensor, tuple(shard.metadata.shard_sizes), "its shard's metadata")
    listed = [(shard.tensor, shard.metadata.shard_offsets) for shard in shards]
    return _listed_layout(tensor, tuple(tensor.metadata().size), listed)


def _listed_layout(
    tensor: Tensor, global_shape: tuple[int, ...], shards: Sequence[tuple[Tensor, Sequence[int]]]
) -> Layout:
    pieces = []
    for shard, offsets in shards:
        if shard.numel():
            window = Window(global_shape, offsets)
            _check_fit(tuple(shard.shape), window)
            pieces.append(Piece(shard.detach(), window))
    return Layout(global_shape, tuple(pieces), True, tensor)


def _dtensor_layout(tensor: DTensor) -> Layout:
    global_shape, mesh = tuple(tensor.shape), tensor.device_mesh
    if (shards := _listed_shards(tensor)) is not None:
        return _listed_layout(tensor, global_shape, shards)
    coordinate = mesh.get_coordinate()
    # Before the next line, so that ranks outside the mesh refuse a Partial too.
    splits = splits_by_dim(tensor, coordinate or (0,) * mesh.ndim)
    if coordinate is None:
        return Layout(global_shape, (), False, tensor)
    runs = [runs_held(size, splits.get(dim, ())) for dim, size in enumerate(global_shape)]
    local = local_tensor(tensor).detach()
    expected = tuple(sum(map(len, dim_runs)) for dim_runs in runs)
    _check_local_shape(local, expected, tensor)
    is_first = not any(
        index
        for index, placement in zip(coordinate, tensor.placements, strict=True)
        if placement.is_replicate()
    )
    return Layout(global_shape, tuple(_cut(local, global_shape, runs)), is_first, tensor)


def _check_local_shape(local: Tensor, expected: tuple[int, ...], source: DTensor | str) -> None:
    # Torch gives empty shards several shapes.
    if local.shape == expected or (0 in expected and local.numel() == 0):
        return
    if not isinstance(source, str):
        source = f"splitting {tuple(source.shape)} as {source.placements}"
    raise ValueError(
        f"The local tensor has shape {tuple(local.shape)}, but {source} gives this rank "
        f"{expected}, so its place in the global tensor is unknown. Shard it as fully_shard "
        "does, or pass the local tensor with a Window."
    )


def _cut(
    local: Tensor, global_shape: tuple[int, ...], runs: Sequence[Sequence[range]]
) -> Iterator[Piece]:
    """One piece for each combination of one run from every dim."""
    placed = [
        zip(dim_runs, itertools.accumulate(map(len, dim_runs), initial=0), strict=False)
        for dim_runs in runs
    ]
    for combination in itertools.product(*placed):
        view = local
        for dim, (run, local_start) in enumerate(combination):
            if len(runs[dim]) > 1:
                view = view.narrow(dim, local_start, len(run))
        yield Piece(view, Window(global_shape, tuple(run.start for run, _ in combination)))


def _listed_shards(tensor: DTensor) -> list[tuple[Tensor, Sequence[int]]] | None:
    """The shards and their offsets, if the local tensor lists them, as a `LocalShardsWrapper` does.

    The placements of such a tensor are only nominal.
    """
    local: Any = local_tensor(tensor)
    if not hasattr(local, "local_shards"):
        return None
    if tensor.device_mesh.ndim > 1:
        raise TypeError(
            f"A DTensor over a {type(local).__name__} needs a mesh of one axis, as it does not say "
            "which ranks are replicas. Use a ShardedTensor (in TorchRec, output_dtensor=False)."
        )
    # With no shard, it still reports one offset.
    return list(zip(local.local_shards(), local.local_offsets(), strict=False))


SHARDED_KINDS: dict[type, ShardedKind] = {
    DTensor: ShardedKind(_dtensor_layout, lambda t: [local_tensor(t)], lambda t: t.device_mesh),
    ShardedTensor: ShardedKind(
        _sharded_tensor_layout, lambda t: [shard.tensor for shard in t.local_shards()], group_of
    ),
}
