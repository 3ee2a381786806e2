"""Compute rows of a recorded tensor whose numbers are on a device, and unknown to the host."""

import torch
from torch import Tensor

from shardinit.init.threads import one_thread
from shardinit.kernels import allocate, draw_
from shardinit.recipe.boxes import Box, Place, translate
from shardinit.recipe.calls import key_of
from shardinit.recipe.replay import Replay, compute, padded, tile_size, to_device
from shardinit.recipe.steps import Constant, Copy, Draw, Unwritten, View, Write
from shardinit.recipe.tasks import Task, run


def gather_rows(view: View, rows: Tensor, row: Place, seed: int | None) -> Tensor:
    """The elements of `view` at `row`, a part of its first row, moved down to each of `rows`."""
    out = allocate((len(rows), *row.shape), view.dtype, rows.device)
    if out.numel() == 0 or _draw_rows(out, view, rows, row, seed):
        return out
    replay = Replay(seed)
    columns = _addresses(row, rows.device)
    for write in replay.in_order(reversed(view.live)):
        count = max(1, tile_size(write) // (4 * row.numel))
        for some_rows, values in zip(rows.split(count), out.split(count), strict=True):
            index = (some_rows[:, None] * view.place.strides[0] + columns).view(-1)
            with one_thread():
                run(_Gather(replay).overlay(write, index, values.view(-1)))
    return out


def _draw_rows(out: Tensor, view: View, rows: Tensor, row: Place, seed: int | None) -> bool:
    """Fill `out` in one pass, if `view` is one plain draw."""
    write, *others = view.live
    if others or not isinstance(step := write.step, Draw):
        return False
    table = Place(row.offset, (view.place.shape[0], *row.shape), view.place.strides)
    (_, stream), *more = translate(Box.of(table), write.region, step.stream)
    if more or stream.shape != table.shape:
        return False
    key, starts = key_of(step.key, seed), rows * stream.strides[0]
    draw_(out, step.distribution, key, stream.offset, (0, *stream.strides[1:]), starts)
    return True


class _Gather:
    """Follows a flat tensor of storage indices back through the writes."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.known: dict[tuple[Write, Place, Place, Tensor, torch.dtype], Tensor] = {}

    def overlay(self, write: Write, index: Tensor, out: Tensor) -> Task[None]:
        """Overwrite those elements of `out` whose index lies in the region of `write`."""
        if not isinstance(write.step, Unwritten):
            inside = _readdress(index, write.region, write.region) == index
            values = yield self._values(write, index, out.dtype)
            out.copy_(torch.where(inside, values.to(out.dtype), out))

    def _values(self, write: Write, index: Tensor, dtype: torch.dtype) -> Task[Tensor]:
        step, region = write.step, write.region
        if isinstance(step, Constant):
            return torch.full((), step.value, dtype=write.dtype, device=index.device)
        if isinstance(step, Draw):
            out = allocate(index.shape, dtype, index.device)
            starts = _readdress(index, region, step.stream)
            draw_(out, step.distribution, key_of(step.key, self.replay.seed), 0, (0,), starts)
            return out
        if isinstance(step, Copy) and step.source.dtype == write.dtype:
            source: Tensor = yield self._read(step.source, dtype, region, index)
            return source[: len(index)]
        if (table := (yield self.replay.table(write))) is not None:
            flat = _readdress(index, region, Place.contiguous(region.shape))
            return to_device(table, index.device)[flat]
        values: Tensor = yield compute(
            write, len(index), lambda view, dtype: self._read(view, dtype, region, index)
        )
        return values

    def _read(self, view: View, dtype: torch.dtype, region: Place, index: Tensor) -> Task[Tensor]:
        key = (view.state, view.place, region, index, dtype)
        if key not in self.known:
            if view.place != region or not region.shape:  # of a scalar, only the first is read
                index = _readdress(index, region, view.place.expand(region.shape))
            # Ones stand in for padding and for indices outside the region: no op fails on them.
            values = torch.ones(padded(len(index)), dtype=dtype, device=index.device)
            for write in reversed(view.live):
                yield self.overlay(write, index, values[: len(index)])
            self.known[key] = values
        return self.known[key]


def _readdress(index: Tensor, region: Place, target: Place) -> Tensor:
    """Where `target` keeps the elements at `index` of `region`. Others get some element of it."""
    rest, total = index - region.offset, torch.full_like(index, target.offset)
    dims = zip(region.strides, region.shape, target.strides, strict=True)
    for stride, size, target_stride in sorted(dims, reverse=True):
        if size > 1:
            digit = (rest // stride).clamp_(0, size - 1)
            rest = rest - digit * stride
            total += digit * target_stride
    return total


def _addresses(place: Place, device: torch.device) -> Tensor:
    total = torch.full((), place.offset, dtype=torch.int64, device=device)
    for size, stride in zip(place.shape, place.strides, strict=True):
        total = total[..., None] + torch.arange(size, device=device) * stride
    return total.view(-1)
