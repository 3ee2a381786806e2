"""`load`: record the model's own `load_state_dict` on a checkpoint. No values are read."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from shardinit._torch import EXTRA_STATE_KEY, is_wrapper, no_modes, sole_inner
from shardinit.adapters import ADAPTERS, Conversion
from shardinit.checkpoint import Checkpoint, ExtraState, KeyMap, Saved, open_saved, renamed
from shardinit.deferred import Attributes, defer
from shardinit.errors import CheckpointError
from shardinit.messages import listed
from shardinit.model import (
    ModelTensor,
    match_tensors,
    named_modules,
    persistent_tensors,
    slots,
    ties,
)
from shardinit.recipe import Copy, View, saved_in
from shardinit.recording import current_recording, saved_tensor
from shardinit.weights.mismatches import dtype_message, missing_message, shape_message
from shardinit.weights.state_dicts import written_by_load
from shardinit.weights.tied_copies import one_of_equals

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Loading:
    """What loading a checkpoint does to a model."""

    views: dict[ModelTensor, View] = field(default_factory=dict)  # the new values
    attributes: Attributes = field(default_factory=list)  # set by hooks and by `set_extra_state`
    names: Collection[str] = ()  # of the saved tensors, after `key_map` and the adapters
    unused: tuple[str, ...] = ()  # keys that nothing reads


def load(
    model: M,
    checkpoint: str | os.PathLike[str],
    *,
    key_map: KeyMap | None = None,
    allow_missing: str | Iterable[str] = (),
) -> M:
    """Make the saved values the recipes of a deferred module. Only headers are read.

    It works inside or outside `defer`, before or after sharding, on a submodule, and several
    times. Later edits see the saved values. The model's `load_state_dict` hooks run.

    Args:
        model: A deferred module. Tensors that already have values keep them, with a warning.
        checkpoint: A file, a folder or a hub name.
        key_map: Renames the checkpoint's keys: a mapping of prefixes, or a function.
        allow_missing: Patterns of the tensors that keep their recipes if the checkpoint lacks them.

    Returns:
        `model`.

    Raises:
        CheckpointError: The checkpoint cannot be read, or does not fit. The model is unchanged.
        ValueError: No tensor of `model` is deferred.

    Example:
        >>> from safetensors.torch import save_file
        >>> save_file({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, "layer.safetensors")
        >>> layer = shardinit.load(shardinit.defer(nn.Linear, 2, 2), "layer.safetensors")
        >>> shardinit.materialize(layer).loaded
        ('weight', 'bias')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if (histories := current_recording()) is None:
        defer(lambda m: load(m, checkpoint, key_map=key_map, allow_missing=allow_missing), model)
        return model
    with no_modes():
        targets = [ModelTensor(t) for t in ties(slots(model)) if t[0].tensor.is_meta]
    if not targets:
        raise ValueError("model has no deferred tensor. Build it with shardinit.defer.")
    loading = record_load(
        model, targets, checkpoint, key_map, allow_missing, lambda t: histories.read(_plain(t))
    )
    with no_modes():
        for target, view in loading.views.items():
            histories.write(_plain(target), Copy(view))
    for owner, name, value in loading.attributes:
        object.__setattr__(owner, name, value)
    return model


def _plain(target: ModelTensor) -> Tensor:
    if not is_wrapper(target.tensor):
        return target.tensor
    if (inner := sole_inner(target.tensor)) is None:
        kind = type(target.tensor).__name__
        raise CheckpointError(f"{target.name} is a {kind}. Load before you convert the model.")
    return inner


def record_load(
    model: nn.Module,
    targets: list[ModelTensor],
    checkpoint: str | os.PathLike[str],
    key_map: KeyMap | None,
    allow_missing: str | Iterable[str],
    values_of: Callable[[ModelTensor], View],
) -> Loading:
    """Find `targets` in `checkpoint`, or raise. Call it while recording. It changes no model."""
    wanted = {name for target in targets if target.is_persistent for name in target.names}
    allowed: set[str] = set()
    for pattern in [allow_missing] if isinstance(allow_missing, str) else allow_missing:
        allowed |= match_tensors(pattern, model, wanted, strict=False)
    with no_modes():
        opened, state = open_saved(checkpoint), persistent_tensors(model)
        with_values = {name for name, tensor in state.items() if not tensor.is_meta}

    found, never_saved = _state_dict(model, state, opened, key_map, wanted)
    given = {name: value for name, value in found.items() if name in wanted or name not in state}
    for target in targets:
        copies = [given[name] for name in target.names if name in given]
        if len(copies) > 1 and all(copy.shape == target.tensor.shape for copy in copies):
            given |= dict.fromkeys(target.names, one_of_equals(copies, target.tensor.dtype))
    try:
        written, attributes = written_by_load(model, targets, given, values_of)
    except RuntimeError as error:
        message = shape_message({name: state[name] for name in state if name in wanted}, given)
        raise CheckpointError(f"{checkpoint}: {message or error}") from error
    views = {target: view for target, view in written.items() if view is not None}

    used = {saved.key for view in views.values() for saved in saved_in(view)}
    unused = tuple(key for key in opened.tensors if key not in used and not _is_extra(key))
    # Whatever is allowed, a checkpoint that fits nothing is a mistake.
    fits = bool(used) or not state.keys().isdisjoint(found)
    missing = [
        target.name
        for target in targets
        if target.is_persistent
        and target not in written
        and not (fits and allowed.intersection(target.names))
        and not all(name in never_saved for name in target.names)
    ]
    if any(problems := [missing_message(missing, unused), dtype_message(views, unused)]):
        raise CheckpointError(f"{checkpoint}: " + "\n".join(filter(None, problems)))
    if kept := [name for name in found if name in with_values]:
        message = f"These tensors already have values, so {checkpoint} is not loaded into them"
        warnings.warn(f"{message}: {listed(kept)}.", stacklevel=2)
    elif not targets and not attributes:
        warnings.warn(
            f"No tensor of the model waits for values, so nothing is loaded from {checkpoint}. "
            "Pass it to the call that fills the model: the first materialize, or distribute.",
            stacklevel=2,
        )
    return Loading(views, attributes, set(found), unused)


def _state_dict(
    model: nn.Module,
    state: dict[str, Tensor],
    opened: Checkpoint,
    key_map: KeyMap | None,
    wanted: set[str],
) -> tuple[dict[str, Any], Collection[str]]:
    """The checkpoint under the model's names, and the names that its library never saves."""
    contents: dict[str, Saved | ExtraState] = {**opened.tensors, **opened.extra_state}
    takers = {
        name
        for name, module in (named_modules(model) if opened.extra_state else ())
        if type(module).set_extra_state is not nn.Module.set_extra_state
    }
    own: dict[str, Any] = {}
    foreign = {}
    for name, saved in renamed(contents, key_map, state).items():
        if isinstance(saved, ExtraState):
            if name.rpartition(".")[0] in takers:  # another's may not even be readable
                with no_modes():
                    own[name] = saved.read()
        # Some conversions keep the name and the shape, and would scramble a model's own state dict.
        elif _is_extra(name) or (
            opened.is_state_dict and name in state and state[name].shape == saved.shape
        ):
            own[name] = saved_tensor(saved)
        else:
            foreign[name] = saved_tensor(saved)
    conversion = Conversion(foreign)
    for adapter in ADAPTERS:
        conversion = adapter.from_saved(model, conversion, wanted - own.keys())
    return {**conversion.tensors, **own}, conversion.never_saved


def _is_extra(key: str) -> bool:
    return key.rpartition(".")[2] == EXTRA_STATE_KEY
