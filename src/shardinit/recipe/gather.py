"""Compute rows of a recorded tensor whose numbers are on a device, and unknown to the host."""

import torch
from torch import Tensor

from shardinit.dtypes import to_device
from shardinit.kernels import allocate, draw_, one_thread
from shardinit.layout import CopyRequest, StridedRegion, translate
from shardinit.recipe.calls import key_of
from shardinit.recipe.replay import Replay, chunk_numel, compute, evaluate, padded
from shardinit.recipe.steps import (
    BlockwiseOp,
    Constant,
    Copy,
    Draw,
    Literal,
    Load,
    Unwritten,
    View,
    Write,
)
from shardinit.recipe.trampoline import Task, run_task


def gather_rows(view: View, rows: Tensor, row: StridedRegion, replay: Replay) -> Tensor:
    """Return the elements of `view` at each of `rows`. `row` gives the wanted columns of row 0."""
    out = allocate((len(rows), *row.shape), view.dtype, rows.device)
    if out.numel() == 0 or _draw_rows(out, view, rows, row, replay.seed):
        return out
    columns = _addresses(row, rows.device)
    uploaded: dict[Write, Tensor] = {}
    for write in replay.in_order(reversed(view.live)):
        count = max(1, chunk_numel(write) // (4 * row.numel))
        for some_rows, values in zip(rows.split(count), out.split(count), strict=True):
            index = (some_rows[:, None] * view.region.strides[0] + columns).view(-1)
            with one_thread():
                run_task(_Gather(replay, uploaded).overlay(write, index, values.view(-1)))
        # What was computed is freed on the replay's schedule.
        uploaded = {w: t for w, t in uploaded.items() if isinstance(w.step, Literal | Load)}
    return out


def _draw_rows(out: Tensor, view: View, rows: Tensor, row: StridedRegion, seed: int | None) -> bool:
    """Fill `out` in one pass, if `view` is one plain draw."""
    write, *others = view.live
    if others or not isinstance(step := write.step, Draw):
        return False
    table = StridedRegion(row.offset, (view.region.shape[0], *row.shape), view.region.strides)
    (_, stream), *more = translate(CopyRequest.of(table), write.region, step.stream)
    if more or stream.shape != table.shape:
        return False
    key, starts = key_of(step.key, seed), rows * stream.strides[0]
    draw_(out, step.distribution, key, stream.offset, (0, *stream.strides[1:]), starts)
    return True


class _Gather:
    """Follows a flat tensor of storage indices back through the writes, for one tile of rows."""

    def __init__(self, replay: Replay, uploaded: dict[Write, Tensor]) -> None:
        self.replay = replay
        self.uploaded = uploaded  # whole values on the rows' device, which all tiles share
        self.known: dict[
            tuple[Write, StridedRegion, StridedRegion, Tensor, torch.dtype], Tensor
        ] = {}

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
        if isinstance(step, Load | BlockwiseOp) and index.is_cpu and region.shape:
            return _fetch_rows(write, _flat_index(index, region), self.replay)
        table: Tensor | None = yield self._whole(write, index.device)
        if table is not None:
            return table[_flat_index(index, region)]
        values: Tensor = yield compute(
            write, len(index), lambda view, dtype: self._read(view, dtype, region, index)
        )
        return values

    def _whole(self, write: Write, device: torch.device) -> Task[Tensor | None]:
        """Return all of `write`, flat and on `device`, unless it is computed by elements."""
        if write not in self.uploaded:
            if isinstance(write.step, Load | BlockwiseOp):  # the host does not know which rows
                table = evaluate(View(write, write.region), self.replay.seed).contiguous().view(-1)
            elif (table := (yield self.replay.table(write))) is None:
                return None
            self.uploaded[write] = to_device(table, device)
        return self.uploaded[write]

    def _read(
        self, view: View, dtype: torch.dtype, region: StridedRegion, index: Tensor
    ) -> Task[Tensor]:
        key = (view.state, view.region, region, index, dtype)
        if key not in self.known:
            if view.region != region or not region.shape:  # of a scalar, only the first is read
                index = _readdress(index, region, view.region.expand(region.shape))
            # Padding, and indices outside the region, get ones: no op fails on those.
            values = torch.ones(padded(len(index)), dtype=dtype, device=index.device)
            for write in reversed(view.live):
                yield self.overlay(write, index, values[: len(index)])
            self.known[key] = values
        return self.known[key]


def _fetch_rows(write: Write, flat: Tensor, outer: Replay) -> Tensor:
    """Return the elements `flat` of saved values, reading only the rows that they lie in."""
    region = write.region
    width = region.numel // region.shape[0]
    rows, places = (flat // width).unique(return_inverse=True)
    out = allocate((len(rows), 1, *region.shape[1:]), write.dtype, flat.device)
    wanted = (region.narrow(0, row, row + 1) for row in rows.tolist())
    Replay(outer.seed, outer.reader).fill_(write, zip(out, wanted, strict=True))
    return out.view(-1)[places * width + flat % width]


def _flat_index(index: Tensor, region: StridedRegion) -> Tensor:
    return _readdress(index, region, StridedRegion.contiguous(region.shape))


def _readdress(index: Tensor, region: StridedRegion, target: StridedRegion) -> Tensor:
    """Return where `target` keeps the elements `index` of `region`, or any place for others."""
    rest, total = index - region.offset, torch.full_like(index, target.offset)
    dims = zip(region.strides, region.shape, target.strides, strict=True)
    for stride, size, target_stride in sorted(dims, reverse=True):
        if size > 1:
            digit = (rest // stride).clamp_(0, size - 1)
            rest = rest - digit * stride
            total += digit * target_stride
    return total


def _addresses(region: StridedRegion, device: torch.device) -> Tensor:
    total = torch.full((), region.offset, dtype=torch.int64, device=device)
    for size, stride in zip(region.shape, region.strides, strict=True):
        total = total[..., None] + torch.arange(size, device=device) * stride
    return total.view(-1)
