"""The dispatch mode that runs a constructor's ops on meta tensors, and notes each as a step."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shardinit._torch import (
    IS_ALL_TRUE,
    TO_COPY,
    EagerDispatchMode,
    Operator,
    OpOverload,
    is_strided,
    is_wrapper,
    leaves,
    map_leaves,
    no_function_modes,
    no_modes,
    operator,
)
from shardinit.init import take_fans
from shardinit.kernels import DRAW_OP, decode_draw
from shardinit.layout import StridedRegion, chunks, is_distributed
from shardinit.recipe import (
    Call,
    Constant,
    Copy,
    Draw,
    DrawName,
    TensorSpec,
    evaluate,
    run_on_full_tensors,
    step_for,
)
from shardinit.recording.decompositions import DECOMPOSITIONS, LIBRARY_DECOMPOSITIONS
from shardinit.recording.histories import RANDOM_INTO_REAL, StorageHistories
from shardinit.recording.index_writes import INDEX_WRITES
from shardinit.recording.seeded_draws import seeded_op
from shardinit.recording.shortcuts import SHORTCUTS
from shardinit.user_frame import user_line

aten = torch.ops.aten
Arguments = dict[str, Any]
_META = torch.device("meta")


class Recorder(EagerDispatchMode):
    """Tries a shortcut, then a special handler, then a decomposition, and else notes the op."""

    def __init__(self, histories: StorageHistories) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.histories = histories

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Arguments | None = None,
    ) -> Any:
        with no_function_modes():
            shortcut = None if types else SHORTCUTS.get(func)
            if shortcut and (result := shortcut(self.histories, *args, **kwargs or {})) is not None:
                return result
            op = operator(func)
            arguments = op.bind(args, kwargs or {})
            tensors = list(leaves(arguments, Tensor))
            if (
                any(is_wrapper(t) and is_distributed(t) for t in tensors)
                or "c10d" in func.namespace
            ):
                self.histories.refuse(
                    f"{op} involves other ranks, and cannot be recorded. Build the model inside "
                    "defer, and shard it afterwards."
                )
            if any(map(is_wrapper, tensors)):
                return NotImplemented  # its ops on the tensors inside it come back here
            if op.is_composite:
                with self:
                    return op.decompose(args, kwargs or {})
            if special := _SPECIAL.get(func.overloadpacket):
                return special(self, op, arguments)
            if op.is_view:
                return op.run(arguments)[0]
            return self._noted(op, arguments, tensors)

    def _noted(self, op: Operator, arguments: Arguments, tensors: list[Tensor]) -> Any:
        """Record `op`, with its draw, and whether its result belongs on the CPU."""
        self.histories.has_drawn |= op.is_random
        record = functools.partial(self._record, op, arguments, tensors)
        result = seeded_op(self.histories, op, arguments, record) if op.is_random else record()
        on_cpu = self.histories.on_cpu
        if on_cpu and not op.written and any(s in on_cpu for s in _storages(tensors)):
            on_cpu.update(_storages(result))
        return result

    def _record(self, op: Operator, arguments: Arguments, tensors: list[Tensor]) -> Any:
        if op.returns_nothing:  # a check, which is skipped if it depends on the seed
            known = all(map(self.histories.is_known, tensors))
            return self._run_now(op, arguments) if known else None
        written = list(leaves([arguments[name] for name in op.written], Tensor))
        if op.returns_value or not all(map(is_strided, tensors)) or _stays_real(op, arguments):
            return self._run_now(op, arguments)
        if not all(tensor.is_meta for tensor in written):
            if op.is_random:
                self.histories.refuse(RANDOM_INTO_REAL)
            return self._run_now(op, arguments)
        if index_write := INDEX_WRITES.get(op.op.overloadpacket):
            with self:
                if index_write(arguments, self._positions):
                    return arguments["self"]
        packet = op.op.overloadpacket
        decomposition = DECOMPOSITIONS.get(packet) or LIBRARY_DECOMPOSITIONS.get(str(packet))
        if decomposition and op.written == ("self",):
            returned, results = arguments["self"], written
        else:
            try:
                returned, results = op.run(_on_meta(arguments))
            except (RuntimeError, ValueError) as error:
                return self._without_meta_kernel(op, arguments, error)
        if not all(map(is_strided, results)):
            return self._run_now(op, arguments)
        inputs = {tensor.untyped_storage() for tensor in tensors if tensor.is_meta}
        for result in results:
            if result.untyped_storage() not in inputs:
                self.histories.start(result)
            elif not written:  # a view, though its schema does not say so
                return returned
        if decomposition and decomposition.applies(results[0], arguments):
            with self:
                decomposition.write(results[0], arguments)
        else:
            self._note(self._call(op, arguments, results), results)
        return returned

    def _call(self, op: Operator, arguments: Arguments, results: Sequence[Tensor]) -> Call:
        recorded = {
            name: map_leaves(value, Tensor, _spec if name in op.unread else self.histories.read)
            for name, value in arguments.items()
        }
        recorded |= {
            name: None for name in ("generator", "device", "pin_memory") if name in op.names
        }
        specs = tuple(map(_spec, results))
        numel = sum(result.numel() for result in results)
        draw_name = self.histories.seeds.draw_name(numel, str(op)) if op.is_random else None
        return Call(op, recorded, specs, torch.get_default_dtype(), user_line(), draw_name)

    def _note(self, call: Call, results: Sequence[Tensor]) -> None:
        for index, result in enumerate(results):
            self.histories.write(result, step_for(call, index))

    def _run_now(self, op: Operator, arguments: Arguments) -> Any:
        """Run `op` on real values, and let the recording go on from its results."""
        if op.is_random:
            self.histories.refuse(f"{op} cannot be recorded with these tensors. Use rules=.")
        real = {
            name: map_leaves(value, Tensor, lambda t, name=name: self._now(op, name, t))  # type: ignore[misc]
            for name, value in arguments.items()
        }
        if "device" in real and real["device"] == _META:
            real["device"] = torch.device("cpu")
        returned = op.run(real)[0]
        originals = {}
        for name in op.written:
            pairs = zip(leaves(arguments[name], Tensor), leaves(real[name], Tensor), strict=True)
            for tensor, values in pairs:
                originals[id(values)] = tensor
                if tensor.is_meta:
                    if name in op.unread and tensor.shape != values.shape:
                        tensor.resize_(values.shape)
                    self.histories.write(tensor, Copy(self.histories.read(values)))

        def recorded(result: Tensor) -> Tensor:
            if id(result) in originals:
                return originals[id(result)]
            stays = not is_strided(result) or _stays_real(op, arguments)
            return result if stays else self.histories.borrow(result)

        return map_leaves(returned, Tensor, recorded)

    def _now(self, op: Operator, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_meta and name in op.unread:
            return torch.empty_like(tensor, device="cpu")
        return self.histories.compute(tensor, "item()" if op.public_name == "item" else str(op))

    def _without_meta_kernel(self, op: Operator, arguments: Arguments, error: Exception) -> Any:
        """Record an op that failed on meta tensors, or raise `error` if the op was misused."""
        known = not op.is_random and all(map(self.histories.is_known, leaves(arguments, Tensor)))
        if known or op.has_dynamic_shape:
            return self._run_now(op, arguments)
        if not isinstance(error, NotImplementedError):
            raise error
        call = self._call(op, arguments, ())
        try:  # once with any seed, for the shapes
            real = run_on_full_tensors(call, {view: evaluate(view, 0) for view in call.inputs}, 0)
        except Exception as failure:
            self.histories.refuse(f"{op} runs neither on meta tensors nor on the CPU: {failure}")
        results = list(leaves([arguments[name] for name in op.written], Tensor))
        fresh = [torch.empty_like(values, device=_META) for values in real[len(results) :]]
        for result in fresh:
            self.histories.start(result)
        results += fresh
        self._note(dataclasses.replace(call, results=tuple(map(_spec, real))), results)
        return op.pack(fresh or results)

    def _positions(self, index: Tensor) -> list[int] | None:
        with no_modes():
            known = self.histories.is_known(index)
            return self.histories.compute(index, "indexing").tolist() if known else None

    def _index(self, op: Operator, a: Arguments) -> Any:
        """Turn a known mask over one dim of saved values into positions, so that they stay lazy."""
        given = [(dim, index) for dim, index in enumerate(a["indices"]) if index is not None]
        if len(given) == 1 and (source := a["self"]).is_meta:
            ((dim, mask),) = given
            if (
                (mask.dtype, mask.shape) == (torch.bool, source.shape[dim : dim + 1])
                and self.histories.read(source).traits.is_saved
                and self.histories.is_known(mask)
            ):
                positions = self.histories.compute(mask, "indexing").nonzero().view(-1)
                a = a | {"indices": [*[None] * dim, positions]}
        return self._noted(op, a, list(leaves(a, Tensor)))

    def _fill(self, op: Operator, a: Arguments) -> Tensor:
        out, value = a["self"], a["value"]
        if isinstance(value, Tensor):
            return self._copy(op, {"self": out, "src": value.view(())})
        if value != 0:
            torch.empty((), dtype=out.dtype, device="cpu").fill_(value)  # raises if it overflows
        self.histories.write(out, Constant(value))
        return out  # type: ignore[no-any-return]

    def _copy(self, op: Operator, a: Arguments) -> Tensor:
        a["src"].expand(a["self"].shape)  # raises if it does not broadcast
        self.histories.write(a["self"], Copy(self.histories.read(a["src"])))
        return a["self"]  # type: ignore[no-any-return]

    def _draw(self, op: Operator, a: Arguments) -> None:
        distribution, own_key, start, steps, row_starts = decode_draw((), a)
        out = a["out"]
        if row_starts is not None:
            self.histories.refuse(
                "init_rows_ is for tables that have values. Call it after materialize."
            )
        op.run(_on_meta(a))  # for its checks
        key: DrawName | int | None = own_key
        if key is None:
            self.histories.has_drawn = True
            key = self.histories.seeds.draw_name(out.numel(), distribution)
            start += key.start
        stream = StridedRegion(start, tuple(out.shape), steps)
        self.histories.write(out, Draw(distribution, key, stream, take_fans(stream.shape)))

    def _lift(self, op: Operator, a: Arguments) -> Tensor:
        """Borrow the result of `torch.tensor` or `torch.from_numpy`."""
        literal: Tensor = a["self"]
        return (
            self.histories.borrow(literal)
            if not literal.is_meta and is_strided(literal)
            else literal
        )

    def _set(self, op: Operator, a: Arguments) -> Tensor:
        """Borrow a real storage that a meta tensor is pointed at, as in `torch.load`."""
        source = a.get("source")
        if a["self"].is_meta and source is not None and source.device != _META:
            if isinstance(source, Tensor):
                a["source"] = self.histories.borrow(source)
            else:
                real = torch.empty(0, dtype=torch.uint8, device=source.device).set_(source)
                a["source"] = self.histories.borrow(real).untyped_storage()
        return op.run(a)[0]  # type: ignore[no-any-return]

    def _equal(self, op: Operator, a: Arguments) -> bool:
        """Compare in chunks, since loaders compare large tied tensors."""
        first, second = a["self"], a["other"]
        if first.shape != second.shape or not (is_strided(first) and is_strided(second)):
            return first.shape == second.shape and bool(self._run_now(op, a))
        return all(
            self._run_now(op, {"self": first[chunk.slices], "other": second[chunk.slices]})
            for chunk in chunks(first.shape, 2**20)
        )

    def _batch_norm(self, op: Operator, a: Arguments) -> Any:
        """Record batch norm, which in eval mode on the CPU writes and returns no statistics."""
        tensors = list(leaves(a, Tensor))
        if a["training"] or a["running_mean"] is None:
            return self._record(op, a, tensors)
        op = dataclasses.replace(op, written=())
        out = op.run(_on_meta(a))[0][0]
        results = out, *(a["running_mean"].new_empty(0, device=_META) for _ in range(2))
        for result in results:
            self.histories.start(result)
        self._note(self._call(op, a, results), results)
        return results

    def _all_true(self, op: Operator, a: Arguments) -> Any:
        """Pass an argument check, as in `torch.distributions`, if it depends on the seed."""
        if self.histories.is_known(a["self"]):
            return self._run_now(op, a)
        return self.histories.borrow(torch.ones((), dtype=torch.bool, device="cpu"))


_SPECIAL: dict[object, Callable[[Recorder, Operator, Arguments], Any]] = {
    aten.fill_: Recorder._fill,
    aten.copy_: Recorder._copy,
    DRAW_OP.overloadpacket: Recorder._draw,
    aten.lift_fresh: Recorder._lift,
    aten.index: Recorder._index,
    aten.equal: Recorder._equal,
    aten.native_batch_norm: Recorder._batch_norm,
    aten.set_: Recorder._set,
    IS_ALL_TRUE: Recorder._all_true,
}


def _stays_real(op: Operator, arguments: Arguments) -> bool:
    """Return whether this is a cast of a real tensor, whose result stays real."""
    moves = op.op.overloadpacket is TO_COPY
    return moves and not arguments["self"].is_meta and arguments["device"] != _META


def _storages(value: object) -> list[UntypedStorage]:
    return [t.untyped_storage() for t in leaves(value, Tensor) if t.is_meta and is_strided(t)]


def _spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.dtype)


def _on_meta(arguments: Arguments) -> Arguments:
    def twin(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_meta else torch.empty_like(tensor, device=_META)

    options = {"device": _META, "generator": None, "pin_memory": None}
    moved: Arguments = map_leaves(arguments, Tensor, twin)
    return moved | {name: value for name, value in options.items() if name in moved}
