"""A plain tensor with the four attributes of torch's `CheckpointableTensor`, as a kind of shard.

It names its windows, but neither the ranks that hold the others nor its replicas. A job that needs
those finds them among the ranks of its `process_group`, with `first_holders`.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from shardinit._torch import has_own_data, install_
from shardinit.layout.chunking import Chunk
from shardinit.layout.pieces import Layout, Piece, ShardedKind, kind_of, register_kind
from shardinit.layout.regions import StridedRegion
from shardinit.messages import listed
from shardinit.ranks import Ranks
from shardinit.stream import Window

_Index = tuple[int, ...]


@dataclass(frozen=True)
class PlainShard:
    """The four attributes. The last three have one entry for each window.

    The local tensor may have padding between its windows. If it has fewer dims than the global one,
    its rows stand for the leading dims of each window.
    """

    global_shape: _Index
    global_offsets: tuple[_Index, ...]
    local_offsets: tuple[_Index, ...]
    local_sizes: tuple[_Index, ...]

    @staticmethod
    def of(tensor: Tensor) -> "PlainShard":
        """Return what a plain shard says of itself, or raise if that does not fit the tensor."""
        if not has_own_data(tensor):
            raise TypeError(
                f"A {type(tensor).__name__} that is quantised, sparse or a wrapper cannot be a "
                "shard through global_shape and global_offsets. Use a dense, plain tensor."
            )
        shape, *lists = given = [getattr(tensor, name) for name in SHARD_ATTRIBUTES]
        problem: str | None
        try:
            shard = PlainShard(_index(shape), *(tuple(map(_index, each)) for each in lists))
        except TypeError:
            problem = "global_shape must be a tuple of integers, and the others tuples of those"
        else:
            if not (problem := _problem(shard, tuple(tensor.shape))):
                return shard
        shown = ", ".join(map("{}={!r}".format, SHARD_ATTRIBUTES, given))
        raise ValueError(f"A shard of shape {tuple(tensor.shape)} has {shown}, but {problem}.")

    def mark_(self, tensor: Tensor) -> Tensor:
        """Give `tensor` the four attributes, and return it."""
        vars(tensor).update(vars(self))
        return tensor

    @property
    def numel(self) -> int:
        """The number of elements in the windows."""
        return sum(map(math.prod, self.local_sizes))

    def windows_in(self, local: StridedRegion) -> list[tuple[Chunk, StridedRegion]]:
        """Return each window that is not empty, and its place in a local tensor at `local`."""
        found = []
        merged = len(self.global_shape) - len(local.shape)
        for start, at, size in zip(
            self.global_offsets, self.local_offsets, self.local_sizes, strict=True
        ):
            if all(size):
                region = local.window(at, _local_size(size, len(local.shape)))
                for inner in reversed(size[1 : merged + 1]):
                    region = region.unflatten(0, inner)
                found.append((Chunk(start, size), region))
        return found


SHARD_ATTRIBUTES = tuple(field.name for field in dataclasses.fields(PlainShard))


@register_kind
class PlainShards(ShardedKind[Tensor]):
    is_followed_by_defer = True
    has_plain_class = True

    def matches(self, tensor: Tensor) -> bool:
        return hasattr(tensor, "global_shape") and all(hasattr(tensor, n) for n in SHARD_ATTRIBUTES)

    def pieces(self, tensor: Tensor) -> Layout:
        shard, local = PlainShard.of(tensor), tensor.detach()
        pieces = (
            Piece(region.view_of(local), Window(shard.global_shape, window.offsets))
            for window, region in shard.windows_in(StridedRegion.of(local))
        )
        return Layout(shard.global_shape, tuple(pieces), True, tensor)

    def local_tensors(self, tensor: Tensor) -> Sequence[Tensor]:
        return [tensor]

    def spread_over(self, tensor: Tensor) -> None:
        return None

    def allocate(self, tensor: Tensor, memory_for: Callable[[Tensor], Tensor]) -> Tensor:
        return PlainShard.of(tensor).mark_(memory_for(tensor))

    def install_(self, tensor: Tensor, values: Tensor) -> Tensor:
        return install_(tensor, values)


def is_plain_shard(tensor: Tensor) -> bool:
    return isinstance(kind_of(tensor), PlainShards)


def global_shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape of the whole tensor. Only a plain shard has another `shape` than that."""
    return PlainShard.of(tensor).global_shape if is_plain_shard(tensor) else tuple(tensor.shape)


def holds_no_window(tensor: Tensor) -> bool:
    """Return whether `tensor` is a plain shard with no element of the global tensor."""
    return is_plain_shard(tensor) and not PlainShard.of(tensor).numel


def with_zero_padding_(tensor: Tensor) -> Tensor:
    """Clear the new memory of a plain shard if some of it is outside all windows. Return it."""
    return tensor.zero_() if PlainShard.of(tensor).numel < tensor.numel() else tensor


def first_holders(layouts: Mapping[str, Layout], ranks: Ranks) -> dict[tuple[str, Chunk], int]:
    """Return the lowest rank that holds each window of each name. Collective.

    `layouts` are those of this rank's plain shards. The result has those of all ranks, in one
    order.

    Raises:
        ValueError: On every rank, unless the distinct windows of each name make up its tensor.
    """
    mine: dict[tuple[str, _Index, Chunk | None], None] = {}
    for name, layout in layouts.items():
        for window in [None, *(piece.chunk for piece in layout.pieces)]:
            mine[name, layout.global_shape, window] = None
    everyone = ranks.merge(mine)
    windows: dict[tuple[str, _Index], list[Chunk]] = {}
    for name, shape, window in everyone:
        windows.setdefault((name, shape), []).extend([window] if window else [])
    problems = [
        f"{name or 'the tensor'} ({problem})"
        for (name, shape), found in windows.items()
        if (problem := _tiling_problem(shape, tuple(found)))
    ]
    if problems:
        raise ValueError(
            f"The ranks' shards do not make up {listed(problems)}. Call this on every rank that "
            "holds a shard, with a process_group= of them all. Their global_shape must be equal, "
            "and any two windows equal or apart."
        )
    return {(name, window): rank for (name, _, window), (rank, _) in everyone.items() if window}


@functools.lru_cache(maxsize=256)  # a model has many tensors, and few ways to split them
def _tiling_problem(shape: _Index, windows: tuple[Chunk, ...]) -> str | None:
    if _any_overlap(windows):
        return "different windows overlap"
    held, total = sum(math.prod(window.shape) for window in windows), math.prod(shape)
    return None if held == total else f"they hold {held:,} of its {total:,} elements"


def _any_overlap(windows: Sequence[Chunk]) -> bool:
    starts = np.array([window.offsets for window in windows], np.int64)
    stops = starts + np.array([window.shape for window in windows], np.int64)
    return any(
        (np.maximum(starts[:n], starts[n]) < np.minimum(stops[:n], stops[n])).all(axis=1).any()
        for n in range(1, len(windows))
    )


def _index(values: Iterable[int]) -> _Index:
    return tuple(map(operator.index, values))


def _local_size(size: _Index, ndim: int) -> _Index:
    """Return a window's size in a local tensor of `ndim` dims, whose rows merge its first dims."""
    merged = len(size) - ndim
    return (math.prod(size[: merged + 1]), *size[merged + 1 :]) if merged else size


@functools.lru_cache(maxsize=1024)
def _problem(shard: PlainShard, local_shape: _Index) -> str | None:
    """Return why a local tensor of this shape cannot be that shard, if it cannot."""
    ndim, local_ndim = len(shard.global_shape), len(local_shape)
    if not len(shard.global_offsets) == len(shard.local_offsets) == len(shard.local_sizes):
        return "the last three need one entry for each window"
    if any(len(each) != ndim for each in (*shard.global_offsets, *shard.local_sizes)):
        return f"each of global_offsets and local_sizes needs {ndim} dims"
    if local_ndim > ndim or (ndim and not local_ndim):
        return f"its own {local_ndim} dims cannot hold windows of {ndim}"
    if any(len(each) != local_ndim for each in shard.local_offsets):
        return f"each of local_offsets needs {local_ndim} dims"
    local_sizes = [_local_size(size, local_ndim) for size in shard.local_sizes]
    for where, shape, windows in [
        ("global", shard.global_shape, [*map(Chunk, shard.global_offsets, shard.local_sizes)]),
        ("local", local_shape, [*map(Chunk, shard.local_offsets, local_sizes)]),
    ]:
        for window in windows:
            if not all(0 <= a <= a + n <= b for a, n, b in zip(*window, shape, strict=True)):
                return f"a window lies outside the {where} tensor"
        if _any_overlap(windows):
            return f"its windows overlap in the {where} tensor"
    return None
