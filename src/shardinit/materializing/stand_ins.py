"""Plan for any kind of sharded meta tensor as if it were a plain one of its global shape."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from shardinit._torch import undoing
from shardinit.layout import can_be_deferred, has_no_values, layout_of
from shardinit.materializing.plan import Plan
from shardinit.model import ModelTensor, registered_slots, ties


def plan_with_stand_ins(
    model: nn.Module, tensors: Iterable[Tensor], plan: Callable[[], Plan]
) -> Plan:
    """Call `plan` with a plain tensor in the place of each one that `defer` does not follow.

    `tensors` are the model's parameters and buffers. The result refers to the model's own tensors.
    """
    if not (wanted := {id(tensor) for tensor in tensors if _needs_stand_in(tensor)}):
        return plan()
    found = [slot for slot in registered_slots(model) if id(slot.tensor) in wanted]
    stand_ins = [(_stand_in(tied[0].tensor), ModelTensor(tied)) for tied in ties(found)]

    def restore() -> None:
        for slot in found:
            slot.put(slot.tensor)

    with undoing(restore):
        for stand_in, target in stand_ins:
            for slot in target.slots:
                slot.put(stand_in)
        planned = plan()
    own = {id(stand_in): target for stand_in, target in stand_ins}
    return replace(
        planned,
        sources=[(own.get(id(t.tensor), t), chosen) for t, chosen in planned.sources],
        attributes=[
            (own[id(owner)].tensor if id(owner) in own else owner, name, value)
            for owner, name, value in planned.attributes
        ],
    )


def _needs_stand_in(tensor: Tensor) -> bool:
    return not can_be_deferred(tensor) and has_no_values(tensor)


def _stand_in(tensor: Tensor) -> Tensor:
    plain = torch.empty(layout_of(tensor).global_shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(plain, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else plain
