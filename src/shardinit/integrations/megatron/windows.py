"""Translate one entry of a `sharded_state_dict()` into a global name and windows.

An entry is a `ShardedTensor`, or a factory that cuts a tensor into several, as for SwiGLU.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from shardinit.errors import Error
from shardinit.layout import PlainShard


def name_and_windows(entry: Any, local: Tensor) -> tuple[str, PlainShard]:
    """Return the name of the global tensor, and the windows of it that `local` holds.

    `local` is the contiguous tensor that `entry` describes. The index of a layer or an expert goes
    into the name. Parts with keys of their own are joined, in the order that `local` has them.
    """
    parts = list(_parts(entry))
    indices = {part.global_offset[: part.prepend_axis_num] for part in parts}
    if (
        len(indices) != 1
        or not all(_is_block_of(part.data, local) for part in parts)
        or sum(part.data.numel() for part in parts) != local.numel()
    ):
        raise not_blocks(entry.key)
    parts.sort(key=lambda part: part.data.storage_offset())
    global_shape, starts = _joined(entry.key, parts, local)
    shard = PlainShard(
        global_shape,
        tuple(
            tuple(map(sum, zip(starts[p.key], p.global_offset[p.prepend_axis_num :], strict=True)))
            for p in parts
        ),
        tuple(_offsets_in(local, part.data) for part in parts),
        tuple(tuple(part.local_shape) for part in parts),
    )
    return ".".join([entry.key, *map(str, indices.pop())]), shard


def not_blocks(key: str) -> Error:
    return Error(
        f"sharded_state_dict() copies, reshapes or transposes {key}, so shardinit cannot tell "
        "where its elements are. Make it return the tensor or slices of it. For Megatron's legacy "
        "GroupedMLP, set moe_use_legacy_grouped_gemm=False."
    )


def _parts(entry: Any) -> Iterator[Any]:
    if isinstance(entry, dict | list | tuple):
        for item in entry.values() if isinstance(entry, dict) else entry:
            yield from _parts(item)
    elif hasattr(entry, "build_fn"):
        yield from _parts(entry.build())
    elif hasattr(entry, "prepend_axis_num"):
        yield entry


def _is_block_of(part: Tensor | None, local: Tensor) -> bool:
    return (
        part is not None
        and part.untyped_storage() is local.untyped_storage()
        and (part.dtype, part.ndim) == (local.dtype, local.ndim)
        and all(n <= 1 or part.stride(dim) == local.stride(dim) for dim, n in enumerate(part.shape))
    )


def _offsets_in(local: Tensor, part: Tensor) -> tuple[int, ...]:
    start = int(part.storage_offset())
    return tuple(start // local.stride(dim) % max(n, 1) for dim, n in enumerate(local.shape))


def _joined(
    name: str, parts: list[Any], local: Tensor
) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
    """Return the shape of the parts' global tensors side by side, and where each key starts."""
    shapes = {part.key: tuple(part.global_shape[part.prepend_axis_num :]) for part in parts}
    first = shapes[parts[0].key]
    if len(shapes) == 1:
        return first, {parts[0].key: (0,) * local.ndim}
    cut = {d for part in parts for d, n in enumerate(part.local_shape) if n != local.shape[d]}
    if len(cut) != 1:
        raise not_blocks(name)
    dim = cut.pop()

    def along(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[:dim], value, *values[dim + 1 :])

    if len({along(shape, 0) for shape in shapes.values()}) != 1:
        raise not_blocks(name)
    *starts, size = itertools.accumulate((shape[dim] for shape in shapes.values()), initial=0)
    origin = (0,) * local.ndim
    return along(first, size), {k: along(origin, at) for k, at in zip(shapes, starts, strict=True)}
