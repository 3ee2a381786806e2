"""Compute any window of a recorded tensor, and no more of it than the window needs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from shardinit._torch import no_autocast
from shardinit.dtypes import as_bits, copy_, to_device
from shardinit.errors import RecordingError
from shardinit.kernels import allocate, draw_, one_thread
from shardinit.layout import (
    Chunk,
    CopyRequest,
    Piece,
    StridedRegion,
    as_windows,
    direct_out,
    translate,
)
from shardinit.recipe.blocks import blocks_in, input_windows
from shardinit.recipe.calls import (
    CPU,
    LANES,
    key_of,
    run_elementwise,
    run_on_block,
    run_on_full_tensors,
    wide,
)
from shardinit.recipe.lookups import look_up_
from shardinit.recipe.read_plans import MAX_STAGED_NUMEL, ReadPlan, plan_regions, rounds_alike
from shardinit.recipe.reductions import is_streamed, reduce
from shardinit.recipe.results import RecentViews, Results, is_statistic
from shardinit.recipe.schedule import MAX_SCRATCH_BYTES, schedule, scratch_bytes
from shardinit.recipe.steps import (
    BlockwiseOp,
    Call,
    Constant,
    Copy,
    Draw,
    Elementwise,
    FullTensorOp,
    Literal,
    Load,
    Lookup,
    Unwritten,
    View,
    Wrapped,
    Write,
    reachable,
    trace,
)
from shardinit.recipe.tables import SMALL, Tables, is_table
from shardinit.recipe.trampoline import Task, run_task
from shardinit.sources import Read, Reader

_CHUNK_BYTES = 8 * 2**20  # all the chunks of one chain together
_SAVED_CHUNK_BYTES = 16 * 2**20  # the same for saved values, whose sizes are counted exactly
_HELD_BYTES = 4 * 2**20
_request_for = functools.lru_cache(maxsize=16)(CopyRequest.of)  # every step of a chunk asks


class Replay:
    """One pass over a recipe. An output may be wider than its state's dtype, to skip a rounding."""

    def __init__(
        self,
        seed: int | None,
        reader: Reader,
        kept: Results | None = None,
        max_scratch_bytes: int = MAX_SCRATCH_BYTES,
        unwritten: int = 0,
    ) -> None:
        self.seed, self.reader = seed, reader
        self._kept, self._max_scratch_bytes = kept or Results(None), max_scratch_bytes
        self._unwritten = Constant(unwritten)
        self._tables, self._recent = Tables(), RecentViews()
        self.results: dict[Call, list[Tensor]] = {}
        self._scalars: dict[object, Tensor] = {}
        self._chunks: dict[object, Tensor] | None = None  # what the outermost chunk has read

    def fill_(self, state: Write, outputs: Iterable[tuple[Tensor, StridedRegion]]) -> None:
        """Overwrite each tensor with the elements of `state` in its region."""
        plan = plan_regions(state, outputs)
        self.reader.read_many(plan.reads)
        self.compute_(plan)

    def compute_(self, plan: ReadPlan) -> None:
        """Run the steps of `plan`. Its direct reads are the caller's to make."""
        self.reader.prefetch(plan.inputs)
        for write in self.in_order(reversed(plan.steps)):  # oldest first: later ones may read them
            for request, out in plan.steps[write]:
                run_task(self._write(write, request, out))

    def in_order(self, writes: Iterable[Write]) -> Iterator[Write]:
        """Yield each write while `results` holds what it reads."""
        stages = schedule(writes, self._reuse)
        needs = scratch_bytes(stages)
        final = {c for work, _ in stages if isinstance(work, Write) for c in work.traits.calls}
        for work, frees in stages:
            if isinstance(work, Write):
                yield work
            elif work not in self.results:
                spare_bytes = self._max_scratch_bytes - needs[work]
                self._kept.make_room(needs, spare_bytes)
                self.results[work] = [_flat(t) for t in self._run(work, spare_bytes)]
                self._kept.keep(work, self.results[work], is_final=work in final)
            for call in frees:
                del self.results[call]

    def _reuse(self, call: Call) -> bool:
        """Take the results of `call` from an earlier replay, and return whether there were any."""
        if (results := self._kept.find(call)) is not None:
            self.results[call] = results
        return results is not None

    def _run(self, call: Call, spare_bytes: int) -> list[Tensor]:
        # What outlives this replay is read apart, so that its files are checked before it is kept.
        outer = self.reader
        with (
            outer.sibling() if is_statistic(call) else contextlib.nullcontext(outer) as self.reader
        ):
            if is_streamed(call):
                with one_thread(), no_autocast():
                    results = [run_task(reduce(call, self._full_tensor, spare_bytes))]
            else:
                inputs = {view: run_task(self._full_tensor(view)) for view in call.inputs}
                with one_thread():
                    results = run_on_full_tensors(call, inputs, self.seed)
        self.reader = outer
        return results

    def table(self, write: Write) -> Task[Tensor | None]:
        """Return all of `write`, flat and on the CPU, unless it is computed by windows."""
        match step := write.step:
            case Literal():
                return _flat(step.values)
            case FullTensorOp():
                return self.results[step.call][step.index]
            case Elementwise() if is_table(write):
                values: Tensor = yield self._tables.get(write, self._compute_table)
                return values
        return None

    def _compute_table(self, write: Write) -> Task[Tensor]:
        assert isinstance(write.step, Elementwise)
        call, region = write.step.call, write.region
        outer, self._chunks = self._chunks, {}
        with one_thread():
            if write.traits.is_random:
                values = yield compute(
                    write,
                    region.numel,
                    lambda view, dtype: self._read(view, dtype, region, region, CPU),
                )
            else:  # in its own shape, it meets the same loops as in eager mode and gets its bits
                inputs = {}
                for view in call.inputs:
                    inputs[view] = yield self._full_tensor(view)
                values = run_on_full_tensors(call, inputs, self.seed)[0]
        self._chunks = outer
        return _flat(values)

    def _full_tensor(self, view: View) -> Task[Tensor]:
        out = _allocate_like(view)
        yield self._fill_request(view.state, CopyRequest(StridedRegion.of(out), view.region), out)
        return out

    def _fill_request(self, state: Write, request: CopyRequest, out: Tensor) -> Task[None]:
        for write, parts in trace(state, request):
            for part in parts:
                yield self._write(write, part, out)

    def _write(self, write: Write, request: CopyRequest, out: Tensor) -> Task[None]:
        step, region = write.step, write.region
        if isinstance(step, Unwritten | Constant):
            _fill_constant(
                request.out.view_of(out),
                step if isinstance(step, Constant) else self._unwritten,
                write.dtype,
            )
        elif isinstance(step, Draw):
            key = key_of(step.key, self.seed)
            for to, index in translate(request, region, step.stream):
                draw_(to.view_of(out), step.distribution, key, index.offset, index.strides)
        elif isinstance(step, Copy) and rounds_alike(step.source, write.dtype, out.dtype):
            for part in translate(request, region, step.source.region.expand(region.shape)):
                yield self._fill_request(step.source.state, part, out)
        elif isinstance(step, Wrapped):
            raise RecordingError(
                f"A {step.spec.kind.__name__} has no plain values to export, or to read after "
                "sharding. Do that before you convert the model."
            )
        elif isinstance(step, Load | BlockwiseOp):
            yield self._by_windows(write, step, request, out)
        elif (table := (yield self.table(write))) is not None:
            flat = StridedRegion.contiguous(region.shape)._replace(offset=table.storage_offset())
            for part in translate(request, region, flat):
                for to, index in part.chunks(_CHUNK_BYTES // 16):
                    copy_(to.view_of(out), index.view_of(table))
        else:
            yield self._in_chunks(write, request, out)

    def _by_windows(
        self, write: Write, step: Load | BlockwiseOp, request: CopyRequest, out: Tensor
    ) -> Task[None]:
        for window, part in as_windows(request, write.region, MAX_STAGED_NUMEL):
            direct = direct_out(part, window.shape)
            values = direct.view_of(out) if direct else allocate(window.shape, write.dtype, CPU)
            if isinstance(step, Load):
                self.reader.read_many([Read(step.tensor, values, window.offsets)])
            else:
                yield self._by_blocks(step, window, values)
            if not direct:
                copy_(part.out.view_of(out), part.source.view_of(values))

    def _by_blocks(self, step: BlockwiseOp, window: Chunk, out: Tensor) -> Task[None]:
        outer, self._chunks = self._chunks, None  # or it would keep every block's inputs
        with one_thread():
            if isinstance(step, Lookup):
                yield look_up_(out, step, window, self._recent_tensor, self._fill_many)
            else:
                yield self._compute_blocks(step, window, out)
        self._chunks = outer

    def _compute_blocks(self, step: BlockwiseOp, window: Chunk, out: Tensor) -> Task[None]:
        blocks = list(blocks_in(step, window))
        start, last = blocks[0].offsets, blocks[-1].slices
        hull = Chunk(start, tuple(end.stop - at for end, at in zip(last, start, strict=True)))
        hulls = input_windows(step, hull)
        held = {}  # an input that is small enough is read once for all blocks
        for view, wanted in zip(step.call.inputs, hulls, strict=True):
            if (region := view.region.window(*wanted)).numel * view.dtype.itemsize <= _HELD_BYTES:
                held[view] = yield self._recent_tensor(View(view.state, region))
        copies: dict[tuple[View, Chunk], Tensor] = {}
        for block in blocks:
            inputs, windows = {}, input_windows(step, block)
            for view, wanted, whole in zip(step.call.inputs, windows, hulls, strict=True):
                if view not in held:
                    part = View(view.state, view.region.window(*wanted))
                    inputs[view] = yield self._recent_tensor(part)
                elif wanted == whole:
                    inputs[view] = held[view]
                elif (view, wanted) in copies:
                    inputs[view] = copies[view, wanted]
                else:  # a copy, since strides and alignment can change the order of a sum
                    part = View(view.state, view.region.window(*wanted))
                    inputs[view] = copies[view, wanted] = _allocate_like(part)
                    copy_(inputs[view], held[view][wanted.within(whole).slices])
            values, common = run_on_block(step.call, inputs), block
            if hull != window:
                common = block.overlap(window)
                values = values[common.within(block).slices]
            copy_(out[common.within(window).slices], values)

    def _recent_tensor(self, view: View) -> Task[Tensor]:
        """Return the values of `view`, which the caller must not change."""
        if (values := self._recent.find(view.state, view.region)) is None:
            values = yield self._full_tensor(view)
            self._recent.keep(view.state, view.region, values)
        return values

    def _fill_many(
        self, state: Write, outputs: Iterable[tuple[Tensor, StridedRegion]]
    ) -> Task[None]:
        """Do what `fill_` does, where `results` already holds what `state` needs."""
        plan = plan_regions(state, outputs)
        self.reader.read_many(plan.reads)
        for write, requests in plan.steps.items():
            for request, out in requests:
                yield self._write(write, request, out)

    def _in_chunks(self, write: Write, request: CopyRequest, out: Tensor) -> Task[None]:
        outermost = self._chunks is None
        device = CPU if write.region.numel <= SMALL else out.device
        serial = isinstance(write.step, Elementwise) and device == CPU
        with one_thread() if serial else contextlib.nullcontext():
            for chunk in request.chunks(chunk_numel(write) if outermost else request.source.numel):
                with self._sharing_chunks():
                    values = yield compute(
                        write,
                        chunk.source.numel,
                        lambda view, dtype, at=chunk.source: self._read(  # type: ignore[misc]
                            view, dtype, write.region, at, device
                        ),
                    )
                    copy_(chunk.out.view_of(out), values.reshape(chunk.out.shape))

    def _read(
        self,
        view: View,
        dtype: torch.dtype,
        region: StridedRegion,
        at: StridedRegion,
        device: torch.device,
    ) -> Task[Tensor]:
        """Return the elements of `view` that meet those `at` of `region`, flat and padded."""
        assert self._chunks is not None
        if not view.region.shape:
            scalar: Tensor = yield self._scalar(view, dtype, device)
            return scalar.expand(padded(at.numel))
        request = _request_for(at)
        is_aligned = view.region == region
        source = region if is_aligned else view.region.expand(region.shape)
        parts = (request,) if is_aligned else tuple(translate(request, region, source))
        key = (view.state, parts, dtype, device)
        values: Tensor | None = self._chunks.get(key)
        if values is not None:
            return values
        if len(parts) == 1 and parts[0].out == request.out and _is_one_step(view, dtype, device):
            write, inner = view.state, parts[0].source
            values = yield _compute_padded(
                write, at.numel, lambda v, dtype: self._read(v, dtype, write.region, inner, device)
            )
            if values.stride() != (1,) or values.dtype != dtype:
                values = values.to(dtype).expand(padded(at.numel)).contiguous()
        else:
            values = allocate((padded(at.numel),), dtype, device)
            for part in parts:
                yield self._fill_request(view.state, part, values)
            if values.numel() > at.numel:  # a real value, so that no op fails on the padding
                copy_(values[at.numel :], values[:1].clone())
        self._chunks[key] = values
        return values

    def _scalar(self, view: View, dtype: torch.dtype, device: torch.device) -> Task[Tensor]:
        key = (view.state, view.region, dtype, device)
        if key not in self._scalars:
            value = allocate((), dtype, device)
            yield self._fill_request(view.state, CopyRequest.of(view.region), value)
            self._scalars[key] = value
        return self._scalars[key]

    @contextlib.contextmanager
    def _sharing_chunks(self) -> Iterator[None]:
        """Compute what several steps read only once, and free it all with the outermost chunk."""
        before = self._chunks
        self._chunks = {} if before is None else before
        yield
        self._chunks = before


def compute(
    write: Write, numel: int, read: Callable[[View, torch.dtype], Task[Tensor]]
) -> Task[Tensor]:
    """Compute `numel` values of a cast or elementwise step, from flat and `padded` inputs."""
    result: Tensor = yield _compute_padded(write, numel, read)
    return result[:numel] if result.dim() else result.expand(numel)


def _compute_padded(
    write: Write, numel: int, read: Callable[[View, torch.dtype], Task[Tensor]]
) -> Task[Tensor]:
    step = write.step
    if isinstance(step, Copy):
        source: Tensor = yield read(step.source, step.source.dtype)
        return source.to(write.dtype)
    assert isinstance(step, Elementwise)
    # Only a result that will be rounded skips its inputs' rounding. A mask must see what is stored.
    rounds_once = write.traits.is_random and wide(write.dtype) != write.dtype
    inputs = {}
    for view in step.call.inputs:
        values = yield read(view, wide(view.dtype) if rounds_once else view.dtype)
        # A tensor with no dims has less say in the result's dtype, so it has to stay one.
        inputs[view] = values if view.region.shape else values[0]
    return run_elementwise(step.call, inputs, padded(numel))


def _is_one_step(view: View, dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether the result of one step on saved values is `view`, and needs no copy."""
    write = view.state
    if not (write.traits.is_saved and isinstance(write.step, Copy | Elementwise)):
        return False
    is_plain = not write.traits.is_random and dtype == write.dtype and device == CPU
    return is_plain and view.live == (write,)


def padded(numel: int) -> int:
    return -(-numel // LANES) * LANES


def chunk_numel(write: Write) -> int:
    """Return how many elements of `write` can be computed at once within the scratch budget."""
    if write.traits.is_saved and not write.traits.is_random:
        most = min(_SAVED_CHUNK_BYTES // _bytes_per_element(write), MAX_STAGED_NUMEL)
        return max(LANES, 1 << most.bit_length() >> 1)  # a power of two, as most blocks are
    count = write.traits.chunks
    if count > 32:  # it counts a shared input once for each reader, and may be far too high
        count = min(count, sum(len(w.inputs) for w in reachable(View(write, write.region))))
    return padded(_CHUNK_BYTES // (8 * (count + 3)) + 1)


def _bytes_per_element(write: Write) -> int:
    """Return the scratch for one element of `write`: that of each view in its chain."""
    sizes, writes, seen = {}, [write], {write}
    for each in writes:  # it grows
        for view in each.inputs if isinstance(each.step, Copy | Elementwise) else ():
            if view.region.shape:
                sizes[view.state, view.region, each.region] = view.dtype.itemsize
                writes += [earlier for earlier in view.live if earlier not in seen]
                seen.update(view.live)
    return sum(sizes.values()) + write.dtype.itemsize


def fill_plainly_(write: Write, piece: Piece, seed: int | None) -> None:
    """Fill a piece of a tensor that is all one draw or one constant, as most are."""
    if isinstance(step := write.step, Draw):
        start = step.stream.offset_of(piece.window.offsets)
        draw_(piece.tensor, step.distribution, key_of(step.key, seed), start, step.stream.strides)
    elif isinstance(step, Constant):
        _fill_constant(piece.tensor, step, write.dtype)


def depends_on_device(view: View) -> bool:
    """Return whether some steps run on the tensor's device, where they may round differently."""
    return view.traits.chunks > 0 and any(
        isinstance(write.step, Elementwise) and write.region.numel > SMALL
        for write in reachable(view)
    )


def _allocate_like(view: View) -> Tensor:
    """Allocate with the strides of a dense view, since strides can change the order of a sum."""
    region = view.region
    return allocate(region.shape, view.dtype, CPU, region.strides if region.is_dense else None)


def _fill_constant(out: Tensor, constant: Constant, dtype: torch.dtype) -> None:
    if constant.is_zero and out.dtype != torch.float8_e8m0fnu:
        as_bits(out).zero_()  # packed dtypes have no fill of their own
    elif out.dtype == dtype:
        out.fill_(constant.value)
    else:
        out.copy_(torch.full((), constant.value, dtype=dtype, device=out.device))


def _flat(values: Tensor) -> Tensor:
    return to_device(values.detach().resolve_conj().resolve_neg(), CPU).contiguous().view(-1)


def evaluate(view: View, seed: int | None = None, unwritten: int = 0) -> Tensor:
    """Return all of `view`, on the CPU, with `unwritten` for the elements that nothing wrote."""
    out = _allocate_like(view)
    with Reader() as reader:
        Replay(seed, reader, unwritten=unwritten).fill_(view.state, [(out, view.region)])
    return out
