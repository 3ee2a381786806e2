"""Compute any box of a recorded tensor, and no more of it than the box needs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from shardinit.init.threads import one_thread
from shardinit.kernels import allocate, draw_
from shardinit.recipe.boxes import Box, Place, tiles, translate
from shardinit.recipe.calls import CPU, LANES, key_of, run_elementwise, run_whole, wide
from shardinit.recipe.schedule import schedule
from shardinit.recipe.steps import (
    Call,
    Constant,
    Copy,
    Draw,
    Elementwise,
    Literal,
    Unwritten,
    View,
    Whole,
    Write,
    reachable,
    trace,
)
from shardinit.recipe.tasks import Task, run
from shardinit.stream import Normal

_TILE_BYTES = 8 * 2**20  # all the tiles of one chain together
_SMALL = 2**16  # elements
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Replay:
    """One pass over a recipe. An output may be wider than its state's dtype, to skip a rounding."""

    def __init__(self, seed: int | None, unwritten: int = 0) -> None:
        self.seed = seed
        self._unwritten = Constant(unwritten)
        self.results: dict[Call, list[Tensor]] = {}
        self._tiles: dict[object, Tensor] | None = None  # what the current outermost tile has read

    def fill_(self, state: Write, requests: Iterable[tuple[Tensor, Place]]) -> None:
        """Overwrite each tensor with the elements of `state` at its place."""
        parts: dict[Write, list[tuple[Box, Tensor]]] = {}
        for out, index in requests:
            for write, boxes in trace(state, Box(Place.of(out), index)):
                parts.setdefault(write, []).extend((box, out) for box in boxes)
        for write in self.in_order(parts):
            for box, out in parts[write]:
                run(self._write(write, box, out))

    def in_order(self, writes: Iterable[Write]) -> Iterator[Write]:
        """Yield each write while `results` holds what it reads."""
        for work, frees in schedule(writes):
            if isinstance(work, Call):
                inputs = {view: run(self._whole(view)) for view in work.inputs}
                with one_thread():
                    self.results[work] = [_flat(t) for t in run_whole(work, inputs, self.seed)]
                del inputs
            else:
                yield work
            for call in frees:
                del self.results[call]

    def table(self, write: Write) -> Task[Tensor | None]:
        """All the values of `write`, flat and on the CPU, if it is not computed box by box."""
        match step := write.step:
            case Literal():
                return _flat(step.values)
            case Whole():
                return self.results[step.call][step.index]
            case Elementwise() if not write.traits.is_random and write.region.numel <= _SMALL:
                # In its own shape, it meets the same loops as in eager mode and gets the same bits.
                with self._sharing_tiles() as known, one_thread():
                    if write not in known:
                        inputs = {}
                        for view in step.call.inputs:
                            inputs[view] = yield self._whole(view)
                        known[write] = _flat(run_whole(step.call, inputs, self.seed)[0])
                    return known[write]
        return None

    def _whole(self, view: View) -> Task[Tensor]:
        out = _allocate_like(view)
        yield self._box(view.state, Box(Place.of(out), view.place), out)
        return out

    def _box(self, state: Write, box: Box, out: Tensor) -> Task[None]:
        for write, parts in trace(state, box):
            for part in parts:
                yield self._write(write, part, out)

    def _write(self, write: Write, box: Box, out: Tensor) -> Task[None]:
        step, region = write.step, write.region
        if isinstance(step, Unwritten | Constant):
            _fill_constant(
                box.out.within(out),
                step if isinstance(step, Constant) else self._unwritten,
                write.dtype,
            )
        elif isinstance(step, Draw):
            key = key_of(step.key, self.seed)
            for to, index in translate(box, region, step.stream):
                draw_(to.within(out), step.distribution, key, index.offset, index.strides)
        elif isinstance(step, Copy) and _rounds_alike(step.source, write.dtype, out.dtype):
            for part in translate(box, region, step.source.place.expand(region.shape)):
                yield self._box(step.source.state, part, out)
        elif (table := (yield self.table(write))) is not None:
            flat = Place.contiguous(region.shape)._replace(offset=table.storage_offset())
            for part in translate(box, region, flat):
                for to, index in tiles(part, _TILE_BYTES // 16):
                    _copy(to.within(out), index.within(table))
        else:
            yield self._in_tiles(write, box, out)

    def _in_tiles(self, write: Write, box: Box, out: Tensor) -> Task[None]:
        outermost = self._tiles is None
        serial = isinstance(write.step, Elementwise) and out.device == CPU
        with one_thread() if serial else contextlib.nullcontext():
            for tile in tiles(box, tile_size(write) if outermost else box.index.numel):
                with self._sharing_tiles():
                    values = yield compute(
                        write,
                        tile.index.numel,
                        lambda view, dtype, at=tile.index: self._read(  # type: ignore[misc]
                            view, dtype, write.region, at, out.device
                        ),
                    )
                    _copy(tile.out.within(out), values.reshape(tile.out.shape))

    def _read(
        self, view: View, dtype: torch.dtype, region: Place, at: Place, device: torch.device
    ) -> Task[Tensor]:
        """The elements of `view` that meet the elements `at` of `region`: flat, and padded."""
        assert self._tiles is not None
        parts = tuple(translate(Box.of(at), region, view.place.expand(region.shape)))
        key = (view.state, parts, dtype, device)
        if key not in self._tiles:
            values = allocate((padded(at.numel),), dtype, device)
            for part in parts:
                yield self._box(view.state, part, values)
            if values.numel() > at.numel:  # a real value, so that no op fails on the padding
                _copy(values[at.numel :], values[:1].clone())
            self._tiles[key] = values
        return self._tiles[key]

    @contextlib.contextmanager
    def _sharing_tiles(self) -> Iterator[dict[object, Tensor]]:
        """Compute what several steps read only once, and free it all with the outermost tile."""
        before = self._tiles
        self._tiles = {} if before is None else before
        yield self._tiles
        self._tiles = before


def compute(
    write: Write, numel: int, read: Callable[[View, torch.dtype], Task[Tensor]]
) -> Task[Tensor]:
    """`numel` values of a cast or an elementwise step, from inputs that are flat and `padded`."""
    step = write.step
    if isinstance(step, Copy):
        source: Tensor = yield read(step.source, step.source.dtype)
        return source[:numel].to(write.dtype)
    assert isinstance(step, Elementwise)
    # Only a result that will be rounded skips its inputs' rounding. A mask must see what is stored.
    rounds_once = write.traits.is_random and wide(write.dtype) != write.dtype
    inputs = {}
    for view in step.call.inputs:
        values = yield read(view, wide(view.dtype) if rounds_once else view.dtype)
        # A tensor with no dims has less say in the result's dtype, so it has to stay one.
        inputs[view] = values if view.place.shape else values[0]
    result = run_elementwise(step.call, inputs, padded(numel))
    return result[:numel] if result.dim() else result.expand(numel)


def padded(numel: int) -> int:
    return -(-numel // LANES) * LANES


def tile_size(write: Write) -> int:
    """How many elements of `write` can be computed at once within the scratch budget."""
    count = write.traits.tiles
    if count > 32:  # it counts a shared input once for each reader, and may be far too high
        count = min(count, sum(len(w.inputs) for w in reachable(View(write, write.region))))
    return padded(_TILE_BYTES // (8 * (count + 3)) + 1)


def _rounds_alike(source: View, dtype: torch.dtype, out_dtype: torch.dtype) -> bool:
    """Whether `source` can be computed straight into the output of a copy to `dtype`."""
    if source.dtype == dtype:
        return True
    if out_dtype != dtype or source.dtype != torch.float32 or wide(dtype) != torch.float32:
        return False
    steps = [write.step for write in source.live]
    return all(isinstance(s, Draw) and isinstance(s.distribution, Normal) for s in steps)


def _allocate_like(view: View) -> Tensor:
    """Strides can change the order of a sum, so keep those of a dense view."""
    place = view.place
    return allocate(place.shape, view.dtype, CPU, place.strides if place.is_dense else None)


def _fill_constant(out: Tensor, constant: Constant, dtype: torch.dtype) -> None:
    if constant.is_zero and out.dtype != torch.float8_e8m0fnu:
        out.view(_WORDS[out.itemsize]).zero_()  # packed dtypes have no fill of their own
    elif out.dtype == dtype:
        out.fill_(constant.value)
    else:
        out.copy_(torch.full((), constant.value, dtype=dtype, device=out.device))


def _copy(out: Tensor, values: Tensor) -> None:
    if out.dtype == values.dtype:
        out, values = out.view(_WORDS[out.itemsize]), values.view(_WORDS[out.itemsize])
    out.copy_(to_device(values, out.device))


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Move values without making the host wait, where the device allows that."""
    if values.device == device:
        return values
    if device.type == "cuda":
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def _flat(values: Tensor) -> Tensor:
    return to_device(values.detach().resolve_conj().resolve_neg(), CPU).contiguous().view(-1)


def evaluate(view: View, seed: int | None = None, unwritten: int = 0) -> Tensor:
    """All of `view`, on the CPU, with `unwritten` for the elements that nothing wrote."""
    out = _allocate_like(view)
    Replay(seed, unwritten).fill_(view.state, [(out, view.place)])
    return out
