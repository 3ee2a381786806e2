"""`DTensor` as a kind of sharded tensor."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from shardinit._torch import install_, is_meta, local_tensor, placed_like, with_placements
from shardinit.layout.pieces import Layout, Piece, ShardedKind, check_local_shape, register_kind
from shardinit.layout.splits import runs_held, splits_by_dim
from shardinit.stream import Window


@register_kind
class DTensors(ShardedKind[DTensor]):
    is_followed_by_defer = True

    def matches(self, tensor: Tensor) -> bool:
        return isinstance(tensor, DTensor)

    def pieces(self, tensor: DTensor) -> Layout:
        global_shape, mesh = tuple(tensor.shape), tensor.device_mesh
        if (shards := _listed_shards(tensor)) is not None:
            return Layout.of_shards(tensor, global_shape, shards)
        coordinate = mesh.get_coordinate()
        # Before the next line, so that ranks outside the mesh refuse a Partial too.
        splits = splits_by_dim(tensor, coordinate or (0,) * mesh.ndim)
        if coordinate is None:
            return Layout(global_shape, (), False, tensor)
        runs = [runs_held(size, splits.get(dim, ())) for dim, size in enumerate(global_shape)]
        local = local_tensor(tensor).detach()
        expected = tuple(sum(map(len, dim_runs)) for dim_runs in runs)
        if local.shape != expected:
            check_local_shape(local, expected, f"splitting {global_shape} as {tensor.placements}")
        is_first = not any(
            index
            for index, placement in zip(coordinate, tensor.placements, strict=True)
            if placement.is_replicate()
        )
        return Layout(global_shape, tuple(_cut(local, global_shape, runs)), is_first, tensor)

    def local_tensors(self, tensor: DTensor) -> Sequence[Tensor]:
        return [local_tensor(tensor)]

    def spread_over(self, tensor: DTensor) -> DeviceMesh:
        return tensor.device_mesh

    def is_meta(self, tensor: DTensor) -> bool:
        return is_meta(local_tensor(tensor))

    def allocate(self, tensor: DTensor, memory_for: Callable[[Tensor], Tensor]) -> DTensor:
        return placed_like(tensor, memory_for(local_tensor(tensor)))

    def install_(self, tensor: DTensor, values: DTensor) -> Tensor:
        return install_(tensor, values)


def is_partial(tensor: Tensor) -> bool:
    """Return whether the values are a reduction over ranks, which no rank holds."""
    return isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements)


def as_replicated(tensor: Tensor) -> Tensor:
    """Return `tensor` on the same memory, with `Replicate` for each `Partial` placement.

    That is true of zeros alone, which every reduction leaves as they are.
    """
    if not isinstance(tensor, DTensor) or not is_partial(tensor):
        return tensor
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return with_placements(tensor, placements)


def is_window_held(tensor: DTensor, window: Sequence[range]) -> bool:
    """Return whether this rank holds `window`, or did before the last of the tensor's splits."""
    if (coordinate := tensor.device_mesh.get_coordinate()) is None:
        return True
    by_dim = splits_by_dim(cast(DTensor, as_replicated(tensor)), coordinate)
    for dim, (size, run) in enumerate(zip(tensor.shape, window, strict=True)):
        splits = by_dim.get(dim, [])
        if all(runs_held(size, splits[:count]) != [run] for count in range(len(splits) + 1)):
            return False
    return True


def _cut(
    local: Tensor, global_shape: tuple[int, ...], runs: Sequence[Sequence[range]]
) -> Iterator[Piece]:
    """Yield a piece for each combination of one run from every dim."""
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
    """Return the shards and their offsets, if a `LocalShardsWrapper` lists them.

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
