"""`defer`, `is_deferred` and `prefix`."""

from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from shardinit._torch import (
    interrupt_safe,
    is_wrapper,
    leaves,
    no_function_modes,
    no_modes,
    no_subclass_functions,
    parameter_dict,
    reset_versions,
)
from shardinit.collector import paused_collector
from shardinit.deferred.built import noting_names
from shardinit.deferred.initialisers import named_views
from shardinit.deferred.placeholders import adopt, describe_own_shards, restore, with_placeholders
from shardinit.deferred.plain_shards import hold_windows
from shardinit.deferred.store import keep, recipes_on
from shardinit.deferred.unreachable import note_unreachable
from shardinit.deferred.values import contents_of, hold, lose, outdate, set_states
from shardinit.deferred.watching import watch_all
from shardinit.deferred.wrappers import is_recorded_wrapper, twin_slots
from shardinit.errors import RecordingError
from shardinit.layout import global_shape_of, is_distributed, is_plain_shard
from shardinit.model import Slot, describe_shards, slots, ties
from shardinit.recipe import Recipe, Renamer, Write
from shardinit.recording import Recording, current_recording, is_recording

P = ParamSpec("P")
T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


@interrupt_safe
def defer(build: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Build a model on the meta device, and record how each tensor gets its values.

    Nothing is allocated. `materialize` later computes this rank's part of each tensor.

    Args:
        build: A class or function that makes the model. Given a deferred module, it may edit or
            extend that instead.
        *args: Passed to `build`.
        **kwargs: Passed to `build`.

    Returns:
        `build(*args, **kwargs)`, whose meta tensors remember the steps that fill them.

    Raises:
        TypeError: If `build` is a model already or not callable, or neither returns a module nor
            is given one.
        RecordingError: If `build` does something that cannot be replayed. The message names the
            line or the tensor.

    Examples:
        >>> model = shardinit.defer(nn.Linear, 8, 4)
        >>> model.weight.is_meta
        True
        >>> report = shardinit.materialize(model, seed=0)
        >>> model.weight.is_meta
        False
    """
    if isinstance(build, nn.Module) or not callable(build):
        raise TypeError(
            f"build must be a class or function that makes the model, not a {type(build).__name__}"
            " object. Write defer(Model, config), not defer(Model(config))."
        )
    if is_recording():  # the outer recording names these draws too
        return build(*args, **kwargs)
    with paused_collector(), no_subclass_functions():  # the recording turns those on again
        return _record(
            lambda: build(*args, **kwargs), [args, kwargs, getattr(build, "__self__", None)]
        )


def _record(build: Callable[[], T], arguments: object) -> T:
    recording = Recording()
    given = list(leaves(arguments, nn.Module))
    has_grad = torch.is_grad_enabled()  # which leaving inference mode would turn on
    with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
        for module in given:
            describe_shards(module)
        before = [slot for module in given for slot in slots(module)]
        adopt(recording, before)
        sharded = [slot for slot in before if slot.tensor.is_meta and is_distributed(slot.tensor)]
        recorded: list[Slot] = []
        roots: list[nn.Module] = []
        try:
            with with_placeholders(recording, sharded) as originals, noting_names(roots):
                try:
                    with recording.active():
                        result = build()
                finally:
                    outdate(recording.edited_storages)
                roots += dict.fromkeys([*leaves(result, nn.Module), *given])
                if not roots:
                    raise TypeError(
                        f"build must return a torch.nn.Module, not {type(result).__name__}, or "
                        "be given the model that it edits, as in defer(edit, model)."
                    )
                for root in roots:
                    describe_own_shards(root)
                everything = [slot for root in roots for slot in slots(root)]
                recorded = [each for slot in everything for each in _plain_slots(recording, slot)]
                _keep_recipes(recording, recorded, originals)
                for slot in everything:
                    if is_recorded_wrapper(slot.tensor):
                        keep(slot.module, slot.path, slot.tensor)
                        watch_all([slot.tensor])
                restore({slot.module for slot in recorded} if originals else (), originals)
        finally:
            recording.fill_escaped_constants(slot.tensor for slot in recorded)
    if sharded:
        _check_still_sharded(sharded, given)
    found = {id(slot.tensor) for slot in recorded}
    note_unreachable(roots, lambda tensor: id(tensor) not in found and recording.made(tensor))
    return result


def is_deferred(module: nn.Module) -> bool:
    """Return whether any tensor of a module waits for `materialize`.

    Args:
        module: A model or a part of one. It may be sharded or wrapped.

    Returns:
        True from `defer` until `materialize`. False for a module that was only built on the meta
        device, or whose tensors another library has offloaded.

    Raises:
        TypeError: If `module` is not a module.

    Examples:
        >>> model = shardinit.defer(nn.Linear, 8, 4)
        >>> shardinit.is_deferred(model)
        True
        >>> report = shardinit.materialize(model, seed=0)
        >>> shardinit.is_deferred(model)
        False
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    if not is_recording() and not any(map(recipes_on, module.modules())):
        return False
    with no_function_modes():
        return any(slot.tensor.is_meta for slot in slots(module))


def prefix(module: M, name: str) -> M:
    """Rename the random draws of a deferred module, so that it is no copy of another.

    A draw's values follow from the seed and its tensor's name, so equal modules that were
    deferred apart would get equal values.

    Args:
        module: A result of `defer`.
        name: Goes, with a dot, before the name of each draw. If it is the module's path in the
            final model, the values are those of deferring the whole model at once.

    Returns:
        `module`, changed in place.

    Raises:
        ValueError: If `name` is empty or no string, or `module` is not deferred.

    Examples:
        >>> student = shardinit.defer(nn.Linear, 8, 8)
        >>> teacher = shardinit.prefix(shardinit.defer(nn.Linear, 8, 8), "teacher")
        >>> report = shardinit.materialize(nn.ModuleList([student, teacher]), seed=0)
        >>> torch.equal(student.weight, teacher.weight)
        False
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"name must be a dotted name, such as 'encoder', not {name!r}.")
    renamer = Renamer(name)
    if is_recording():
        recording = current_recording()
        with no_modes():
            plain = [s.tensor for slot in slots(module) for s in _plain_slots(recording, slot)]
        recording.rename_draws(plain, renamer)
        return module
    found = slots(module)
    with no_function_modes():
        deferred = {contents for slot in found if (contents := contents_of(slot.tensor))}
    if found and not deferred:
        raise ValueError("module has no recipes. Call prefix after defer, before materialize.")
    for contents in deferred:
        contents.states = {dtype: renamer.state(state) for dtype, state in contents.states.items()}
    return module


def _plain_slots(recording: Recording, slot: Slot) -> Iterable[Slot]:
    if not _is_recorded(slot):
        return ()
    return twin_slots(recording, slot) if is_wrapper(slot.tensor) else (slot,)


def _is_recorded(slot: Slot) -> bool:
    tensor = slot.tensor
    if type(tensor) in (nn.Parameter, Tensor):
        return tensor.is_meta
    if is_lazy(tensor):
        raise RecordingError(
            f"{slot.name} is lazy, and has no shape yet. Give its layer the input size, or call "
            "the model once inside defer."
        )
    return tensor.is_meta and (not is_distributed(tensor) or is_plain_shard(tensor))


def _keep_recipes(recording: Recording, found: list[Slot], originals: dict[int, Tensor]) -> None:
    """Leave the recorded values on the model's tensors. `originals` maps placeholders to shards."""
    groups = ties(found)
    tensors = [tied[0].tensor for tied in groups]
    views = recording.name_draws(named_views(groups, recording.final_views(tensors)))
    for tied, recorded in zip(groups, tensors, strict=True) if originals else ():
        tensor = originals.get(id(recorded), recorded)
        if (global_shape_of(tensor), tensor.dtype) != (global_shape_of(recorded), recorded.dtype):
            raise RecordingError(
                f"{tied[0].name} is sharded, so an edit cannot change its shape or dtype. "
                "Edit it first."
            )
    states: dict[UntypedStorage, dict[torch.dtype, Write]] = {}
    kept, shards = [], []
    for tied, recorded, view in zip(groups, tensors, views, strict=True):
        tensor = originals.get(id(recorded), recorded)
        if tensor is recorded:
            states.setdefault(tensor.untyped_storage(), {})[view.dtype] = view.state
        elif isinstance(tensor, DTensor) or is_plain_shard(tensor):
            tensor.requires_grad_(recorded.requires_grad)
            shards.append((tensor, view))
        else:
            continue
        kept.append(tensor)
        for slot in tied:
            # A list of a module's own parameters, as in an RNN, is left behind by sharding.
            if slot.kind != "attribute" or tied[0].kind != "parameter":
                keep(slot.module, slot.path, tensor)
    on_cpu = recording.cpu_storages
    for storage, by_dtype in states.items():
        set_states(storage, by_dtype).on_cpu |= storage in on_cpu
    for shard, view in shards:  # last, since its local part may lie in one of those storages
        if isinstance(shard, DTensor):
            hold(shard, Recipe(view))
        elif shard.untyped_storage() in recording.edited_storages:
            lose(shard, "an edit wrote to its local tensor, and not through the model")
        else:
            hold_windows(shard, Recording().view(shard), view)
    reset_versions(kept)
    watch_all(kept)


def _check_still_sharded(sharded: list[Slot], given: list[nn.Module]) -> None:
    """Raise if an edit has replaced a sharded parameter, of which FSDP2 keeps its own record."""
    now = {s.name: s.tensor for module in given for s in slots(module)}
    owners = {owner for module in given for owner in module.modules()}

    def successor(slot: Slot) -> Tensor | None:
        if slot.module in owners:
            return parameter_dict(slot.module).get(slot.path)
        return now.get(slot.name, slot.tensor)  # a module may be deleted, but not replaced

    replaced = [s.name for s in sharded if s.kind == "parameter" and successor(s) is not s.tensor]
    if replaced:
        raise RecordingError(
            f"The edit replaces {', '.join(replaced)}, which the model has already sharded. "
            "Make this edit before sharding."
        )
