"""Say how a checkpoint fails to fit a model, and what to do about it.

Each `*_message` function returns an empty string if nothing is wrong.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from shardinit._torch import buffer_dict, child_dict, non_persistent_buffers, parameter_dict
from shardinit.deferred import Built, built_of
from shardinit.layout import global_shape_of
from shardinit.materializing.loading.keys import dropping_key_map, suggest_key_map
from shardinit.messages import listed
from shardinit.model import ModelTensor, canonical, named_modules, parents
from shardinit.recipe import View, is_computed, saved_in

_PATH_PARTS = 3  # as in 7.mlp.experts


def missing_message(missing: list[str], unused: Sequence[str]) -> str:
    if not missing:
        return ""
    message = f"no values for {len(missing)} of the model's tensors: {listed(missing)}."
    if moved := _moved_by_an_edit(missing, unused):
        return (
            f"{message} An edit, such as adding adapters, seems to have moved them: the checkpoint "
            f"has {moved[1]} for {moved[0]}. Call shardinit.load before the edit."
        )
    if key_map := suggest_key_map(missing, unused):
        return f"{message} Did you mean key_map={key_map!r}?"
    message += (
        " To initialise them, or to keep the values that they have, pass "
        f"allow_missing=[{missing[0]!r}, ...]."
    )
    return message + (f" To rename keys, pass key_map. Unused: {listed(unused)}." if unused else "")


def _moved_by_an_edit(missing: list[str], unused: Sequence[str]) -> tuple[str, str] | None:
    """Return a missing name and an unused key that differ by a prefix and one inner part."""
    keys = set(unused)
    for name in missing:
        parts = name.split(".")
        for start, left_out in itertools.combinations(range(len(parts) - 1), 2):
            if (key := ".".join(parts[start:left_out] + parts[left_out + 1 :])) in keys:
                return name, key
    return None


def rearranged_message(
    missing: Sequence[str], unused: Sequence[str], packed_keys: Collection[str]
) -> str:
    """Name a missing tensor with packed keys in a submodule of its module, as of stacked experts.

    A loader may rename how keys start, so only the ends of the modules' paths are compared.
    """
    by_module = {tuple(name.split(".")[:-1][-_PATH_PARTS:]): name for name in missing}
    for key in filter(packed_keys.__contains__, unused) if by_module else ():
        parts = tuple(key.split("."))
        for stop in range(_PATH_PARTS, len(parts) - 1):
            if name := by_module.get(parts[stop - _PATH_PARTS : stop]):
                return (
                    f"{name} gets no values, and the model has no place for {key}. The tool that "
                    "packed the checkpoint has rearranged that module. Load the model that it was "
                    "made from."
                )
    return ""


def shape_message(model: Mapping[str, Tensor], found: Mapping[str, object]) -> str:
    wrong = [
        f"{name} is {list(saved.shape)} there and {list(global_shape_of(tensor))} in the model"
        for name, tensor in model.items()
        if isinstance(saved := found.get(name), Tensor) and saved.shape != global_shape_of(tensor)
    ]
    advice = "Check the model's config. To initialise a tensor instead, give it a rule, or"
    advice += " leave its key out with key_map={key: None} and allow it to be missing."
    return f"wrong shapes: {listed(wrong, '; ')}. {advice}" if wrong else ""


def dtype_message(
    loaded: Mapping[ModelTensor, View], unused: Sequence[str], packed_keys: Collection[str]
) -> str:
    """Name the saved tensors that no cast turns into values. Those of `packed_keys` are decoded."""
    has_scales = any("scale" in key for key in unused)
    wrong = [
        f"{saved.key} is {saved.dtype} there and {view.dtype} in the model"
        for view in loaded.values()
        for saved in saved_in(view)
        if saved.key not in packed_keys
        if not _casts(saved.dtype, view.dtype, has_scales) and not is_computed(view)
    ]
    advice = "If the checkpoint is quantised, dequantise it first."
    return f"a cast would change the meaning: {listed(wrong, '; ')}. {advice}" if wrong else ""


def _casts(saved: torch.dtype, model: torch.dtype, has_scales: bool) -> bool:
    if saved == model:
        return True
    if torch.float4_e2m1fn_x2 in (saved, model):
        return False
    if saved.itemsize == 1 and saved != torch.bool and model.is_floating_point:
        return saved.is_floating_point and not has_scales  # else the codes of quantised values
    return model == torch.bool or torch.can_cast(saved, model)


def unplaced_message(model: nn.Module, unread: Mapping[str, str], keys: Collection[str]) -> str:
    """Name those of the `unread` tensors that `model` ought to have a place for.

    `unread` maps each one's key to the name that it would have in `model`. `keys` are all the
    checkpoint's.
    """
    modules = dict(named_modules(model)) if unread else {}
    offenders = []
    verdicts: dict[tuple[object, ...], bool] = {}
    for key, name in unread.items():
        owner = next(path for path in parents(name) if path in modules) if name else ""
        rest = name.removeprefix(owner).removeprefix(".")
        part, dot, _ = rest.partition(".")
        # Beside the model, a file may hold other heads, other models and counters.
        at_top = not owner or rest == canonical(key)
        if (case := (owner, part, dot, at_top)) not in verdicts:
            verdicts[case] = _lacks(modules, owner, part, is_module=bool(dot), at_top=at_top)
        if verdicts[case]:
            offenders.append(key)
    if not offenders:
        return ""
    return (
        f"the model has no place for {len(offenders)} of the saved tensors: {listed(offenders)}. "
        "Build it with the config that the checkpoint was saved from. If you mean to leave them "
        f"out, pass key_map={dropping_key_map(offenders, keys)}, or add that to your own."
    )


def _lacks(
    modules: Mapping[str, nn.Module], owner: str, part: str, *, is_module: bool, at_top: bool
) -> bool:
    """Return whether the module at `owner` should have a child, or else a tensor, called `part`."""
    module = modules[owner]
    if not is_module and part in non_persistent_buffers(module):
        return False
    if _was_cut(module, _records(modules, owner), part, is_module=is_module):
        return False
    if not at_top or part.isdigit():
        return True
    # The model knows the name, as after `self.norm = None`, so its config can turn that part on.
    declared = (parameter_dict(module).keys(), buffer_dict(module).keys(), vars(module), ["bias"])
    is_declared = any(part in names for names in declared)
    return is_declared and (not is_module or getattr(module, part, None) is None)


def _was_cut(module: nn.Module, records: set[Built], part: str, *, is_module: bool) -> bool:
    """Return whether `module`, or one that it replaced, once had a `part`."""
    if built_of(module) is None and isinstance(module, nn.Identity | nn.ModuleDict):
        return True  # with no record, a stand-in or a missing entry is the only trace of a cut
    if not is_module:
        return any(part in built.tensors for built in records)
    siblings = (built_of(child) for child in module.children())
    return (
        part in child_dict(module)  # torch keeps the name of a child that was set to None
        or any(part in built.children for built in records)
        or any(built and part in (built.sibling_names or ()) for built in siblings)
    )


def _records(modules: Mapping[str, nn.Module], path: str) -> set[Built]:
    """Return the records of the module at `path`, and of all that were there before it."""
    records: set[Built] = set()
    if path:
        parent, _, part = path.rpartition(".")
        records.update(*(above.children.get(part, ()) for above in _records(modules, parent)))
    return records | {built} if (built := built_of(modules[path])) else records
