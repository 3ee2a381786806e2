"""Record what a model's `load_state_dict`, with its hooks, would write. Call it while recording."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from shardinit._torch import (
    is_strided,
    is_wrapper,
    leaves,
    loads_plainly,
    no_modes,
    own_class,
    sole_inner,
)
from shardinit.deferred import Attributes, recipe_of, restore_module_state, unwritten_like
from shardinit.layout import PlainShard, global_shape_of, is_plain_shard
from shardinit.materializing.live import check_writable
from shardinit.model import (
    ModelTensor,
    global_names,
    named_modules,
    registered_slots,
    remove_wrappers_,
    ties,
)
from shardinit.recipe import Copy, Literal, Recipe, View, lift, reachable
from shardinit.recording import current_recording, view_of


class HookResults(NamedTuple):
    """What `load_state_dict` would do to a model."""

    views: dict[ModelTensor, View]  # the new values
    kept: set[ModelTensor]  # a hook gave these their own values, as BatchNorm does its counter
    attributes: Attributes
    left_over: Collection[str]  # names in the state dict that no hook took out


def record_load_state_dict(
    model: nn.Module, targets: list[ModelTensor], state: Mapping[str, Any], *, in_defer: bool
) -> HookResults:
    """Return what loading `state` would do to `targets`. The model is not changed.

    `in_defer` says that the current recording, and no earlier one, has the model's recipes.

    Raises:
        RuntimeError: For all that the modules and their hooks object to, as in torch.
    """
    with no_modes():
        for target in targets:
            if is_lazy(target.tensor):
                check_writable(target)
        if (views := _plain_copies(model, targets, state)) is not None:
            return HookResults(views, set(), [], state)
        before = {target: _values_before(target, in_defer) for target in targets}
    attributes: Attributes = []
    with torch.no_grad(), restore_module_state(model, attributes):
        results = _load_into_placeholders(model, before, state)
    with no_modes():
        live = (view for target, view in before.items() if not target.tensor.is_meta)
        recorded = (t for *_, value in attributes for t in leaves(value, Tensor) if t.is_meta)
        _snapshot_if_read(live, [*results.views.values(), *map(view_of, recorded)])
    return results._replace(attributes=attributes)


def _plain_copies(
    model: nn.Module, targets: list[ModelTensor], state: Mapping[str, Any]
) -> dict[ModelTensor, View] | None:
    """Return the new values if loading only copies each tensor, as for most models, or else None.

    This avoids torch's loader, whose time is quadratic in the number of a module's children.
    """
    if not all(map(loads_plainly, dict(named_modules(model)).values())):
        return None
    views = {}
    for target in targets:
        tensor = target.tensor
        for name in (s.name for s in target.slots if s.is_persistent and s.name in state):
            is_plain = own_class(tensor) in (nn.Parameter, Tensor, DTensor)
            saved = state[name]
            if not (is_plain and type(saved) is Tensor and saved.shape == global_shape_of(tensor)):
                return None
            views[target] = Recipe(view_of(saved)).cast(tensor.dtype).view
    return views


def _values_before(target: ModelTensor, in_defer: bool) -> View:
    """Return the values that a hook sees in `target`. Those of a live tensor are not copied."""
    tensor = target.tensor
    if tensor.is_meta and not in_defer:
        return (recipe_of(target.slots) or Recipe.lost(tensor, "not made by defer")).view
    if is_plain_shard(tensor) and tensor.is_meta:
        return lift(view_of(tensor), PlainShard.of(tensor))
    plain = sole_inner(tensor) if tensor.is_meta and is_wrapper(tensor) else tensor
    if plain is None or is_wrapper(plain) or is_plain_shard(plain) or not is_strided(plain):
        return Recipe.lost(tensor, f"reads {target.name}, whose values are not all here").view
    if tensor.is_meta:
        return view_of(plain)
    return View.of(Literal(tensor.detach()), tuple(tensor.shape), tensor.dtype)


def _load_into_placeholders(
    model: nn.Module, before: Mapping[ModelTensor, View], state: Mapping[str, Any]
) -> HookResults:
    """Put a recorded tensor of the global shape into every slot, and run torch's loader."""
    recording = current_recording()
    first_states = {}
    with no_modes():
        for tied in ties(registered_slots(model)):
            placeholder = unwritten_like(recording, tied[0].tensor)
            for slot in tied:
                slot.put(placeholder)
        for target, view in before.items():
            if target.slots[0].kind != "attribute":
                recording.adopt(target.slots[0].get(), view)
            first_states[target] = view_of(target.slots[0].get()).state
    renamed = global_names(model)
    taken = {*renamed, *renamed.values()}  # a local name may be another rank's global one
    local = {name: value for name, value in state.items() if name not in taken}
    local |= {own: state[name] for own, name in renamed.items() if name in state}
    incompatible = remove_wrappers_(model).load_state_dict(local, strict=False)

    views, kept = {}, set()
    for target, first in first_states.items():
        view = view_of(target.slots[0].get())
        if view.region.shape != global_shape_of(target.tensor):
            raise RuntimeError(f"a hook reshapes {target.name}. Give it that shape before loading.")
        step = view.state.step
        if isinstance(step, Copy) and step.source.state is first:
            kept.add(target)
        elif view.state is not first or (not view.region.numel and target.name in state):
            views[target] = view
    left_over = getattr(incompatible, "unexpected_keys", state)  # an override may return nothing
    others = (renamed.keys() - renamed.values()) & state.keys()
    return HookResults(views, kept, [], [*(renamed.get(n, n) for n in left_over), *others])


def _snapshot_if_read(live: Iterable[View], readers: Iterable[View]) -> None:
    """Copy the live tensors that `readers` depend on, since the fill will overwrite them."""
    if steps := {view.state.step for view in live}:
        for step in steps.intersection(w.step for view in readers for w in reachable(view)):
            if isinstance(step, Literal):
                step.values.data = step.values.clone()
