"""A tensor's local data as boxes of its global shape."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardinit.layout.ranks import Ranks
from shardinit.layout.splits import runs_held
from shardinit.layout.torch_internals import (
    ShardedTensor,
    is_distributed,
    listed_shards,
    local_tensor,
    splits_by_dim,
)
from shardinit.stream import Window


@dataclass(frozen=True, eq=False)
class Piece:
    """A plain, detached view of live local data, and the box of the global tensor that it holds."""

    tensor: Tensor
    window: Window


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
        return Ranks.of([self._tensor])


def layout_of(tensor: Tensor, window: Window | None = None) -> Layout:
    """The layout of a plain tensor, `DTensor` or `ShardedTensor`. No collectives, no host syncs."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}.")
    if window is not None and is_distributed(tensor):
        raise ValueError(
            f"window is for plain tensors: a {type(tensor).__name__} knows its own windows. "
            "Leave window out."
        )
    if isinstance(tensor, DTensor):
        if (shards := listed_shards(tensor)) is not None:
            return _listed_layout(tensor, tuple(tensor.shape), shards)
        return _dtensor_layout(tensor)
    if isinstance(tensor, ShardedTensor):
        return _sharded_tensor_layout(tensor)
    return _plain_layout(tensor, window)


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
    coordinate = mesh.get_coordinate()
    # Before the next line, so that ranks outside the mesh refuse a Partial too.
    splits = splits_by_dim(tensor, coordinate or (0,) * mesh.ndim)
    if coordinate is None:
        return Layout(global_shape, (), False, tensor)
    runs = [runs_held(size, splits.get(dim, ())) for dim, size in enumerate(global_shape)]
    local = local_tensor(tensor)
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
    for box in itertools.product(*placed):
        view = local
        for dim, (run, local_start) in enumerate(box):
            if len(runs[dim]) > 1:
                view = view.narrow(dim, local_start, len(run))
        yield Piece(view, Window(global_shape, tuple(run.start for run, _ in box)))
