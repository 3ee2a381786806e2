"""Follow one torch call that is made on deferred tensors outside `defer`.

A write is recorded on the spot, as `defer(edit, model)` would. So is a call that computes a new
tensor, which may be written back. Whatever cannot be recorded loses its values, so that
`materialize` raises. That includes draws, which get their names only when `defer` returns.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardinit._torch import (
    TorchDispatchMode,
    has_own_data,
    in_forward,
    is_mode_active,
    leaves,
    map_leaves,
    reset_versions,
    run_as_on_cpu,
)
from shardinit.deferred.errors import check_needs_no_values, still_deferred
from shardinit.deferred.values import (
    REPLACED,
    WRITTEN,
    contents_of,
    hold,
    lose,
    notice_writes,
    plain,
    recipe_for,
    set_state,
    set_twin,
)
from shardinit.errors import RecordingError
from shardinit.recipe import Recipe, Write
from shardinit.recording import Recording, is_cast, written_by

_DRAWN = "drawn after defer"
_COPIES = {"to", "type", "type_as", "half", "bfloat16", "float", "double", "clone", "contiguous"}
# With these, `distribute_tensor` cuts a shard. `new_zeros` is FSDP2's, and is not worth recording.
_MOVES = {*_COPIES, "empty_like", "pad", "constant_pad_nd", "cat"}
_TO_PYTHON = {"__bool__", "__int__", "__float__", "__complex__", "__index__", "__array__"}
_TO_PYTHON |= {"__contains__", "is_nonzero", "allclose", "equal"}
_UNRECORDED = {"new_zeros", "new_empty"}


class FunctionCall(NamedTuple):
    """A call as `__torch_function__` gets it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def tensors(self) -> list[Tensor]:
        return list(leaves([self.args, self.kwargs], Tensor))

    def on_twins(self) -> "FunctionCall":
        return FunctionCall(self.function, *map_leaves((self.args, self.kwargs), Tensor, plain))


def follow(call: FunctionCall) -> Any:
    """Run `call`, and note the values of the tensors that it makes or writes to."""
    tensors = call.tensors()
    deferred = [tensor for tensor in tensors if contents_of(tensor)]
    if not deferred:
        return call.run()
    for tensor in deferred:
        notice_writes(tensor)
    if call.args and call.args[0] is deferred[0]:
        check_needs_no_values(call.name, call.args, call.kwargs)
    if any(not t.is_meta and t.dim() and has_own_data(t) for t in tensors) and in_forward():
        raise still_deferred("forward")
    try:
        if call.function == Tensor.data.__set__:  # type: ignore[attr-defined]
            return _set_data(*call.args)
        if written := written_by(call.name, call.args, call.kwargs):
            return _write(call, written)
        return _read(call)
    finally:
        for tensor in deferred:
            notice_writes(tensor)


def _run_on_meta(call: FunctionCall) -> Any:
    """Run `call` as torch does. If it fails for lack of values, say how to get them."""
    try:
        return call.run()
    except (RuntimeError, TypeError) as error:
        is_mixed = any(not tensor.is_meta and tensor.dim() for tensor in call.tensors())
        if is_mixed or call.name in _TO_PYTHON or isinstance(error, NotImplementedError):
            raise still_deferred(f"{call.name}()") from error
        error.add_note("The tensor is deferred, and has no values until shardinit.materialize.")
        raise


def _write(call: FunctionCall, written: list[Tensor]) -> Any:
    if not all(tensor.is_meta for tensor in written):
        raise still_deferred(f"{call.name}() into a tensor that has memory")
    if any(contents.is_filled for tensor in written if (contents := contents_of(tensor))):
        raise RecordingError(
            f"{call.name}() writes to a tensor that was taken from the model before materialize, "
            "and is no longer part of it. Take it from the model again, as with state_dict()."
        )
    twins = call.on_twins()
    # Ops such as batch norm write to arguments unannounced, so a forward is never followed.
    if _can_record(twins) and not in_forward():
        with contextlib.suppress(RecordingError):
            result, recording = _recorded(twins)
            reset_versions(tensor for tensor in twins.tensors() if tensor.is_meta)
            for tensor in map(plain, written):
                _note(tensor, recording, tensor)
            originals = {id(plain(tensor)): tensor for tensor in written}
            return map_leaves(result, Tensor, lambda tensor: originals.get(id(tensor), tensor))
    result = _run_on_meta(call)
    for tensor in filter(contents_of, written):
        lose(tensor, WRITTEN)
    return result


def _set_data(tensor: Tensor, data: Tensor) -> None:
    if not isinstance(data, Tensor) or isinstance(tensor, DTensor) != isinstance(data, DTensor):
        tensor.data = data
        lose(tensor, REPLACED)
    elif isinstance(tensor, DTensor):
        recipe = recipe_for(data) or Recipe.lost(data, REPLACED)
        tensor.data = data
        plain(tensor).data = torch.empty(recipe.shape, dtype=recipe.dtype, device="meta")
        hold(tensor, recipe)
    elif not data.is_meta and has_own_data(data):
        _write(FunctionCall(Tensor.data.__set__, (tensor, data), {}), [tensor])  # type: ignore[attr-defined]
    else:
        tensor.data = data
        if not contents_of(data):
            lose(tensor, REPLACED)


def _is_cast(call: FunctionCall) -> bool:
    """Return whether autocast applies. A forward on meta inputs is left as torch runs it."""
    is_on = torch.is_autocast_enabled("cpu")
    return is_on and is_cast(*call) and _can_record(call) and not in_forward()


def _read(call: FunctionCall) -> Any:
    result = run_as_on_cpu(*call) if _is_cast(call) else _run_on_meta(call)
    made = list(leaves(result, Tensor))
    if all(not tensor.is_meta or contents_of(tensor) for tensor in made):  # views, at most
        return result
    twins = call.on_twins()
    if any(isinstance(tensor, DTensor) for tensor in made):
        # Some calls make sense only for the DTensors. Their results are simply not deferred.
        with contextlib.suppress(RuntimeError), torch.no_grad():
            for tensor, twin in zip(made, leaves(_read(twins), Tensor), strict=True):
                if isinstance(tensor, DTensor) and contents_of(twin) and twin.shape == tensor.shape:
                    set_twin(tensor, twin)
    elif call.name not in _UNRECORDED and all(map(has_own_data, made)):
        _derive(twins, made)
    return result


def _derive(call: FunctionCall, made: list[Tensor]) -> None:
    """Note the values of the new tensors that `call` has made."""
    first, *_ = call.tensors()
    source = contents_of(first)
    if call.name in _COPIES and (recipe := recipe_for(first)):
        hold(made[0], recipe)
    elif call.name == "empty_like":
        set_state(made[0], Write.nothing(made[0].dtype))
    elif _can_record(call):
        with contextlib.suppress(RecordingError), torch.no_grad():  # they stay plain meta tensors
            again, recording = _recorded(call)
            for tensor, recorded in zip(made, leaves(again, Tensor), strict=True):
                if not contents_of(tensor):
                    _note(tensor, recording, recorded)
    if call.name in _MOVES and source and (contents := contents_of(made[0])):
        contents.moved_from = source.origin


def _can_record(call: FunctionCall) -> bool:
    """Return whether all operands have known values, and no other dispatch mode is on."""
    known = (has_own_data(t) and (not t.is_meta or contents_of(t)) for t in call.tensors())
    return all(known) and not is_mode_active(TorchDispatchMode)


def _recorded(call: FunctionCall) -> tuple[Any, Recording]:
    recording = Recording()
    with recording.active():
        return call.run(), recording


def _note(tensor: Tensor, recording: Recording, recorded: Tensor) -> None:
    if recording.has_drawn:
        lose(tensor, _DRAWN)
    elif tensor is recorded:
        set_state(tensor, recording.final_views([tensor])[0].state)
    else:
        hold(tensor, Recipe(recording.view(recorded)))
