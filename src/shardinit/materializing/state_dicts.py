"""What a model's `load_state_dict` would write into its tensors. Call it while recording."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardinit._torch import loads_plainly, no_modes, own_class
from shardinit.deferred import Attributes, restore_module_state, unwritten_like
from shardinit.model import ModelTensor, named_modules, registered_slots, remove_wrappers_, ties
from shardinit.recipe import Copy, Recipe, View
from shardinit.recording import Recording, current_recording, view_of

# None is for a tensor that a hook left with its own values, as BatchNorm does with its counter.
Written = dict[ModelTensor, View | None]


def written_by_load(
    model: nn.Module,
    targets: list[ModelTensor],
    state: Mapping[str, Any],
    values_of: Callable[[ModelTensor], View],
) -> tuple[Written, Attributes, Collection[str]]:
    """The targets' new values, what hooks set, and the keys that no hook took out of `state`.

    The model is not changed. Raises torch's `RuntimeError` for all that the modules and their
    hooks object to.
    """
    recording = current_recording()
    attributes: Attributes = []
    if (written := _copies(recording, model, targets, state)) is not None:
        return written, attributes, state
    with torch.no_grad(), restore_module_state(model, attributes):
        written, unexpected = _into_placeholders(recording, model, targets, state, values_of)
    return written, attributes, unexpected


def _copies(
    recording: Recording,
    model: nn.Module,
    targets: list[ModelTensor],
    state: Mapping[str, Any],
) -> Written | None:
    """None unless loading is a plain copy of each tensor, as it is for most models.

    Torch goes through a module's keys once for each of its children, which is quadratic.
    """
    if not all(map(loads_plainly, dict(named_modules(model)).values())):
        return None
    written: Written = {}
    with no_modes():
        for target in targets:
            tensor = target.tensor
            for name in (s.name for s in target.slots if s.is_persistent and s.name in state):
                is_plain = own_class(tensor) in (nn.Parameter, Tensor, DTensor)
                saved = state[name]
                if not (is_plain and type(saved) is Tensor and saved.shape == tensor.shape):
                    return None
                written[target] = Recipe(recording.view(saved)).cast(tensor.dtype).view
    return written


def _into_placeholders(
    recording: Recording,
    model: nn.Module,
    targets: list[ModelTensor],
    state: Mapping[str, Any],
    values_of: Callable[[ModelTensor], View],
) -> tuple[Written, Collection[str]]:
    before = {}
    with no_modes():
        for tied in ties(registered_slots(model)):
            placeholder = unwritten_like(recording, tied[0].tensor)
            for slot in tied:
                slot.put(placeholder)
        for target in targets:
            if target.slots[0].kind != "attribute":
                recording.adopt(target.slots[0].get(), values_of(target))
            before[target] = recording.view(target.slots[0].get()).state
    result = remove_wrappers_(model).load_state_dict(dict(state), strict=False)

    written: Written = {}
    for target in targets:
        view = view_of(target.slots[0].get())
        if view.region.shape != target.tensor.shape:
            raise RuntimeError(f"a hook reshapes {target.name}. Give it that shape before loading.")
        step = view.state.step
        if isinstance(step, Copy) and step.source.state is before[target]:
            written[target] = None
        elif view.state is not before[target] or (not view.region.numel and target.name in state):
            written[target] = view
    return written, getattr(result, "unexpected_keys", state)  # an override may return nothing
