"""Hand the filled memory to the model: to all of its tensors, or to none."""

import contextlib
from collections.abc import Collection
from typing import NoReturn

import torch
from torch import Tensor, nn

from shardinit._torch import can_swap, install_, uninterrupted, unprofiled
from shardinit.deferred import Attributes, forget, set_attribute_
from shardinit.errors import RecordingError, UninitializedError
from shardinit.layout import can_be_deferred, has_no_values, kind_of
from shardinit.materializing.allocation import Allocation
from shardinit.messages import listed
from shardinit.model import ModelTensor

_PROFILE_LATER = (
    "Call defer before the profiler starts, or profile without record_shapes and profile_memory."
)


def unswappable(allocations: Collection[Allocation]) -> set[Allocation]:
    """Return those that need a new tensor object, because a profiler holds the old one."""
    found = {
        allocation
        for allocation in allocations
        if not can_swap(allocation.target.tensor) and can_be_deferred(allocation.target.tensor)
    }
    targets = (allocation.target for allocation in found)
    if held := [t.name for t in targets if any("." in slot.path for slot in t.slots)]:
        raise RecordingError(
            f"A profiler holds {listed(sorted(held))}, so they cannot be filled in place, and a "
            f"container refers to them. {_PROFILE_LATER}"
        )
    return found


def commit(
    model: nn.Module,
    allocations: Collection[Allocation],
    replaced: set[Allocation],
    attributes: Attributes,
    *,
    ends_deferral: bool,
) -> None:
    """Put the new memory into the model, and set `attributes`. A Ctrl-C waits for the end.

    `replaced` is the result of `unswappable`. With `ends_deferral`, the modules drop their recipes.
    """
    with uninterrupted(), unprofiled(), contextlib.ExitStack() as undo:
        for owner, name, value in attributes:
            if name == "requires_grad" or name in vars(owner):
                undo.callback(object.__setattr__, owner, name, getattr(owner, name))
            else:
                undo.callback(object.__delattr__, owner, name)
            set_attribute_(owner, name, value)
        for allocation in allocations:
            _install(allocation, allocation in replaced, undo)
        slots = (slot for allocation in allocations for slot in allocation.target.slots)
        if left := [s.name for s in slots if s.kind != "attribute" and has_no_values(s.get())]:
            raise UninitializedError(
                f"Their modules do not take new values for {listed(left)}. Build those modules "
                "outside defer."
            )
        undo.pop_all()
        if ends_deferral:
            forget(model.modules())
        for allocation in replaced:
            _retire(allocation.target)


def _install(allocation: Allocation, replace: bool, undo: contextlib.ExitStack) -> None:
    target, tensor = allocation.target, allocation.target.tensor
    if allocation.padded is not None:
        undo.callback(allocation.padded[0].use, allocation.padded[0].memory)
    if replace:
        undo.callback(_put, target, tensor)
        _put(target, _successor(tensor, allocation.values))
    else:
        put_in_ = kind.install_ if (kind := kind_of(tensor)) else install_
        undo.callback(put_in_, tensor, put_in_(tensor, allocation.values))
        for slot in target.slots:
            if isinstance(slot.module, torch.jit.ScriptModule) and slot.kind != "attribute":
                slot.put(tensor)  # it holds the contents, not the object
    if allocation.padded is not None:
        allocation.padded[0].use(allocation.padded[1])


def _retire(target: ModelTensor) -> None:
    """Make a replaced parameter raise for an optimiser that holds it, which would train nothing."""
    message = (
        f"A profiler held {target.name}, so materialize gave the model a new Parameter, and this "
        f"is the old one. Build the optimiser after materialize. Or else: {_PROFILE_LATER}"
    )

    def grad(_: Tensor) -> NoReturn:
        raise RecordingError(message)

    if isinstance(old := target.tensor, nn.Parameter):
        old.__class__ = type(type(old).__name__, (type(old),), {"grad": property(grad)})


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
