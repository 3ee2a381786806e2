"""Compute any window of a recorded tensor, and no more of it than the window needs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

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
from shardinit.recipe.blocks import block_calls
from shardinit.recipe.calls import CPU, LANES, key_of, run_elementwise, run_on_full_tensors, wide
from shardinit.recipe.read_plans import MAX_STAGED_NUMEL, ReadPlan, plan_regions, rounds_alike
from shardinit.recipe.schedule import schedule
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


class Replay:
    """One pass over a recipe. An output may be wider than its state's dtype, to skip a rounding."""

    def __init__(self, seed: int | None, reader: Reader, unwritten: int = 0) -> None:
        self.seed, self.reader = seed, reader
        self._unwritten = Constant(unwritten)
        self._tables = Tables()
        self.results: dict[Call, list[Tensor]] = {}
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
        for work, frees in schedule(writes):
            if isinstance(work, Call):
                inputs = {view: run_task(self._full_tensor(view)) for view in work.inputs}
                with one_thread():
                    self.results[work] = [
                        _flat(t) for t in run_on_full_tensors(work, inputs, self.seed)
                    ]
                del inputs
            else:
                yield work
            for call in frees:
                del self.results[call]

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
        outer, self._chunks = (
            self._chunks,
            None,
        )  # or an outer chunk would keep every block's inputs
        for block, call in block_calls(step, window):
            inputs = {}
            for view in call.inputs:
                inputs[view] = yield self._full_tensor(view)
            with one_thread():
                (values,) = run_on_full_tensors(call, inputs, self.seed)
            common = block.overlap(window)
            copy_(out[common.within(window).slices], values[common.within(block).slices])
        self._chunks = outer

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
        parts = tuple(translate(CopyRequest.of(at), region, view.region.expand(region.shape)))
        key = (view.state, parts, dtype, device)
        if key not in self._chunks:
            values = allocate((padded(at.numel),), dtype, device)
            for part in parts:
                yield self._fill_request(view.state, part, values)
            if values.numel() > at.numel:  # a real value, so that no op fails on the padding
                copy_(values[at.numel :], values[:1].clone())
            self._chunks[key] = values
        return self._chunks[key]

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
        inputs[view] = values if view.region.shape else values[0]
    result = run_elementwise(step.call, inputs, padded(numel))
    return result[:numel] if result.dim() else result.expand(numel)


def padded(numel: int) -> int:
    return -(-numel // LANES) * LANES


def chunk_numel(write: Write) -> int:
    """Return how many elements of `write` can be computed at once within the scratch budget."""
    count = write.traits.chunks
    if count > 32:  # it counts a shared input once for each reader, and may be far too high
        count = min(count, sum(len(w.inputs) for w in reachable(View(write, write.region))))
    return padded(_CHUNK_BYTES // (8 * (count + 3)) + 1)


def fill_plainly_(write: Write, piece: Piece, seed: int | None) -> None:
    """Fill a piece of a tensor that is all one draw or one constant, as most are."""
    if isinstance(step := write.step, Draw):
        start = step.stream.window(piece.window.offsets, ()).offset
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
        Replay(seed, reader, unwritten).fill_(view.state, [(out, view.region)])
    return out
