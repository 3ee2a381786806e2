"""`shardinit plan`: shard a deferred model as one rank of a fake process group, and describe it."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch.distributed as dist
from rich.console import Console
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import init_fake_process_group
from shardinit.cli.models import ModelChoice
from shardinit.cli.output import MISTAKES, UNLIMITED, size, table
from shardinit.deferred import recipe_of
from shardinit.dtypes import dtype_name
from shardinit.layout import runs_held, splits_by_dim
from shardinit.materializing import plan_sources
from shardinit.model import Slot, slots, ties, without_indices
from shardinit.parallel import shard


@dataclass(frozen=True)
class Row:
    """A tensor, or `count` tensors whose names differ only in their indices."""

    name: str
    count: int
    shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    dtype: str
    placement: str
    recipe: str
    tied: tuple[str, ...]


@dataclass(frozen=True)
class JobPlan:
    ok: bool
    model: str
    world_size: int
    rank: int
    parameters: int
    total_bytes: int
    rank_bytes: int
    max_rank_bytes: int
    min_rank_bytes: int
    fullest_rank: int
    emptiest_rank: int
    problems: list[str]
    tensors: list[Row]


def plan(choice: ModelChoice, config: Path | None, world_size: int, rank: int) -> JobPlan:
    """Describe what `rank` would hold. This allocates no tensor's data, and starts no process."""
    model = choice.deferred()
    with _as_rank(rank, world_size):
        shard(model, config)
        problems = _problems(model)
        tied = [group for group in ties(slots(model)) if not group[0].is_second_reference]
        rows = [_row(group) for group in tied]
        tensors = [group[0].tensor for group in tied]
        held = _bytes_by_rank(tensors, world_size)
    return JobPlan(
        ok=not problems,
        model=choice.text,
        world_size=world_size,
        rank=rank,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        total_bytes=sum(tensor.numel() * tensor.dtype.itemsize for tensor in tensors),
        rank_bytes=int(held[rank]),
        max_rank_bytes=int(held.max()),
        min_rank_bytes=int(held.min()),
        fullest_rank=int(held.argmax()),
        emptiest_rank=int(held.argmin()),
        problems=problems,
        tensors=_folded(rows),
    )


@contextlib.contextmanager
def _as_rank(rank: int, world_size: int) -> Iterator[None]:
    init_fake_process_group(rank, world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def _problems(model: nn.Module) -> list[str]:
    """Return the error that `materialize` would raise, if any."""
    try:
        plan_sources(model, seed=0)
    except MISTAKES as error:
        return [f"{type(error).__name__}: {error}"]
    return []


def _row(tied: Sequence[Slot]) -> Row:
    tensor = tied[0].tensor
    name, *others = dict.fromkeys(slot.name for slot in tied)
    recipe = recipe_of(tied) if tensor.is_meta else None
    coordinate = tensor.device_mesh.get_coordinate() if isinstance(tensor, DTensor) else None
    return Row(
        name=name,
        count=1,
        shape=tuple(tensor.shape),
        local_shape=_local_shape(tensor, coordinate or ()),
        dtype=dtype_name(tensor.dtype),
        placement=_placement(tensor),
        recipe=recipe.describe() if recipe else "none" if tensor.is_meta else "has values already",
        tied=tuple(others),
    )


def _placement(tensor: Tensor) -> str:
    if not isinstance(tensor, DTensor):
        return "whole on each rank"
    parts = [
        f"dim {dim} over {ranks}" if dim is not None else f"{ranks} copies"
        for placement, ranks in zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        for dim in [getattr(placement, "dim", None)]
        if ranks > 1
    ]
    return ", ".join(parts) or "whole on each rank"


def _local_shape(tensor: Tensor, coordinate: Sequence[int]) -> tuple[int, ...]:
    splits = splits_by_dim(tensor, coordinate) if isinstance(tensor, DTensor) else {}
    runs = (runs_held(size, splits.get(dim, ())) for dim, size in enumerate(tensor.shape))
    return tuple(sum(map(len, dim_runs)) for dim_runs in runs)


def _bytes_by_rank(tensors: Sequence[Tensor], world_size: int) -> np.ndarray:
    """Return the bytes that each rank holds. Tensors of one layout are worked out together."""
    held = np.zeros(world_size, dtype=np.int64)
    alike: dict[object, list[DTensor]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            alike[tensor.shape, tensor.device_mesh, tensor.placements].append(tensor)
        else:
            held += tensor.numel() * tensor.dtype.itemsize
    for group in alike.values():
        itemsizes = sum(tensor.dtype.itemsize for tensor in group)
        for coordinate, rank in np.ndenumerate(group[0].device_mesh.mesh.numpy()):
            held[rank] += itemsizes * math.prod(_local_shape(group[0], coordinate))
    return held


def _folded(rows: Sequence[Row]) -> list[Row]:
    """Merge the rows that differ only in the indices in their names."""
    alike: dict[Row, list[Row]] = defaultdict(list)
    for row in rows:
        name, *tied = map(without_indices, (row.name, *row.tied))
        alike[replace(row, name=name, tied=tuple(tied))].append(row)
    folded = []
    for group in alike.values():
        names = zip(*((row.name, *row.tied) for row in group), strict=True)
        name, *tied = map(_pattern, names)
        folded.append(replace(group[0], name=name, tied=tuple(tied), count=len(group)))
    return folded


def _pattern(names: Sequence[str]) -> str:
    """Join names that differ only in their indices, as in `layers.{0-2,5}.weight`."""
    columns = zip(*(name.split(".") for name in names), strict=True)
    return ".".join(parts[0] if len(set(parts)) == 1 else _ranges(parts) for parts in columns)


def _ranges(indices: Sequence[str]) -> str:
    numbers = set(map(int, indices))
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    runs = (str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
    return "{" + ",".join(runs) + "}"


def _show_tensors(result: JobPlan, console: Console) -> None:
    """Print a table, or an indented list if the terminal is too narrow for the names."""
    here = f"on rank {result.rank}"
    rows = table(
        "tensor", "count", "shape", "dtype", "placement", here, "recipe", numbers=("count",)
    )
    lines = []
    for row in result.tensors:
        shape, local = (" x ".join(map(str, s)) or "scalar" for s in (row.shape, row.local_shape))
        names = [row.name, *row.tied]
        rows.add_row(
            "\n= ".join(names), str(row.count), shape, row.dtype, row.placement, local, row.recipe
        )
        lines += [
            " = ".join(names) + f" ({row.count} tensors)" * (row.count > 1),
            f"    {shape} {row.dtype}, {row.placement}: {local} {here}",
            f"    {row.recipe}",
        ]
    width = console.measure(rows, options=console.options.update_width(UNLIMITED)).maximum
    console.print(rows if width <= console.width else "\n".join(lines))


def show(result: JobPlan, console: Console) -> None:
    _show_tensors(result, console)
    console.print(
        f"\n{result.parameters:,} parameters; {size(result.total_bytes)} with the buffers"
    )
    most, least = size(result.max_rank_bytes), size(result.min_rank_bytes)
    if result.max_rank_bytes == result.min_rank_bytes:
        console.print(f"Every rank holds {most}.")
    else:
        console.print(
            f"Of {result.world_size:,} ranks, the fullest (rank {result.fullest_rank}) holds "
            f"{most}, and the emptiest (rank {result.emptiest_rank}) holds {least}."
        )
    for problem in result.problems:
        console.print(f"\nmaterialize would raise {problem}", style="red")
