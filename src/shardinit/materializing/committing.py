"""Hand the filled memory to the model: to all of its tensors, or to none."""

import contextlib
import gc
import signal
import threading
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from shardinit._torch import can_swap, install_, undoing, unprofiled
from shardinit.deferred import Attributes, forget
from shardinit.errors import RecordingError, UninitializedError
from shardinit.materializing.allocation import Allocation
from shardinit.messages import listed
from shardinit.model import ModelTensor


def unswappable(allocations: Collection[Allocation]) -> set[Allocation]:
    """Those that need a new tensor object. Raise if something would go on using the old one."""
    found = {allocation for allocation in allocations if not can_swap(allocation.target.tensor)}
    if not found:
        return found
    optimisers = (
        each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)
    )
    optimised = {
        id(p) for each in optimisers for group in each.param_groups for p in group["params"]
    }
    held = [
        target.name
        for target in (allocation.target for allocation in found)
        if id(target.tensor) in optimised or any("." in slot.path for slot in target.slots)
    ]
    if held:
        raise RecordingError(
            f"A profiler holds {listed(sorted(held))}, so they cannot be filled in place, and an "
            "optimiser or a container refers to them. Call defer before the profiler starts, or "
            "profile without record_shapes and profile_memory."
        )
    return found


def commit(
    model: nn.Module,
    allocations: Collection[Allocation],
    replaced: set[Allocation],
    attributes: Attributes,
) -> None:
    """`replaced` is the result of `unswappable`. A Ctrl-C takes effect after the commit."""
    with _uninterrupted(), unprofiled(), contextlib.ExitStack() as undo:
        for owner, name, value in attributes:
            if name == "requires_grad" or name in vars(owner):
                undo.callback(object.__setattr__, owner, name, getattr(owner, name))
            else:
                undo.callback(object.__delattr__, owner, name)
            object.__setattr__(owner, name, value)
        for allocation in allocations:
            _install(allocation, allocation in replaced, undo)
        slots = (slot for allocation in allocations for slot in allocation.target.slots)
        if left := [slot.name for slot in slots if slot.kind != "attribute" and slot.get().is_meta]:
            raise UninitializedError(
                f"Their modules do not take new values for {listed(left)}. Build those modules "
                "outside defer."
            )
        undo.pop_all()
        forget(model.modules())


def _install(allocation: Allocation, replace: bool, undo: contextlib.ExitStack) -> None:
    target, tensor = allocation.target, allocation.target.tensor
    if allocation.padded is not None:
        undo.callback(allocation.padded[0].use, allocation.padded[0].memory)
    if replace:
        undo.callback(_put, target, tensor)
        _put(target, _successor(tensor, allocation.values))
    else:
        undo.callback(install_, tensor, install_(tensor, allocation.values))
        for slot in target.slots:
            if isinstance(slot.module, torch.jit.ScriptModule) and slot.kind != "attribute":
                slot.put(tensor)  # it holds the contents, not the object
    if allocation.padded is not None:
        allocation.padded[0].use(allocation.padded[1])


def _successor(tensor: Tensor, values: Tensor) -> Tensor:
    new = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    vars(new).update(vars(tensor) | vars(new))
    return new


def _put(target: ModelTensor, tensor: Tensor) -> None:
    for slot in target.slots:
        if slot.kind != "attribute":
            slot.put(tensor)
        else:
            vars(slot.module)[slot.path] = tensor


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back SIGINT until the block has ended. Only the main thread ever gets it."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    pending = []
    try:
        with undoing(lambda: signal.signal(signal.SIGINT, handler)):
            signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
            yield
    finally:
        if pending:
            handler(*pending[0])
