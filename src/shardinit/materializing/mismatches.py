"""Say how a checkpoint fails to fit a model, and what to do about it."""

import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shardinit.formats import suggest_key_map
from shardinit.messages import listed
from shardinit.model import ModelTensor
from shardinit.recipe import View, is_computed, saved_in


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
    message += f" To initialise them, pass allow_missing=[{missing[0]!r}, ...]."
    return message + (f" To rename keys, pass key_map. Unused: {listed(unused)}." if unused else "")


def _moved_by_an_edit(missing: list[str], unused: Sequence[str]) -> tuple[str, str] | None:
    """A missing name, and an unused key that it equals but for a prefix and one inner part."""
    keys = set(unused)
    for name in missing:
        parts = name.split(".")
        for start, left_out in itertools.combinations(range(len(parts) - 1), 2):
            if (key := ".".join(parts[start:left_out] + parts[left_out + 1 :])) in keys:
                return name, key
    return None


def shape_message(model: Mapping[str, Tensor], found: Mapping[str, object]) -> str:
    wrong = [
        f"{name} is {list(saved.shape)} there and {list(tensor.shape)} in the model"
        for name, tensor in model.items()
        if isinstance(saved := found.get(name), Tensor) and saved.shape != tensor.shape
    ]
    advice = "Check the model's config. To initialise a tensor instead, give it a rule, or"
    advice += " leave its key out with key_map={key: None} and allow it to be missing."
    return f"wrong shapes: {listed(wrong, '; ')}. {advice}" if wrong else ""


def dtype_message(loaded: Mapping[ModelTensor, View], unused: Sequence[str]) -> str:
    has_scales = any("scale" in key for key in unused)
    wrong = [
        f"{saved.key} is {saved.dtype} there and {view.dtype} in the model"
        for view in loaded.values()
        for saved in saved_in(view)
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
