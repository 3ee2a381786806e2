"""The folders that peft's `save_pretrained` writes: the adapters, without the base model."""

import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardinit._torch import EXTRA_STATE_KEY
from shardinit.errors import CheckpointError
from shardinit.integrations.peft.bases import (
    adapted_weights,
    changes_base_unrepeatably,
    frozen_names,
    merged_names,
    trained_names,
    unpublished_names,
)
from shardinit.integrations.transformers import (
    HAS_ADAPTERS,
    files_written_by,
    generation_files,
    pretrained_models,
    unwrapped_copy,
)
from shardinit.messages import listed
from shardinit.model import PICKLED_SUFFIX, join, named_modules, registered_slots
from shardinit.recipe import read_by
from shardinit.recording import converted
from shardinit.saving import OR_STATE_DICT, Folder, TiedTensors
from shardinit.sources import LazyTensor


class _Pickle(NamedTuple):
    """Stands for a module's extra state while peft picks. `content` is None if it has none."""

    content: Tensor | None


def make_folders(
    model: nn.Module, tied: TiedTensors, is_export: bool, dtype: torch.dtype | None
) -> Sequence[Folder]:
    """Return a folder for each adapter of a `PeftModel`, or of transformers after `add_adapter`.

    An export holds the base model too, so it is not made here.
    """
    if is_export or (library := sys.modules.get("peft.peft_model")) is None:
        return ()
    unwrapped: Any
    if is_peft_model := isinstance(dict(named_modules(model))[""], library.PeftModel):
        unwrapped = unwrapped_copy(model)
        adapters, prefix = list(unwrapped.peft_config), ""
    elif (unwrapped := pretrained_models(model).get("")) is not None and HAS_ADAPTERS.read(
        unwrapped
    ):
        adapters, prefix = unwrapped.active_adapters(), "base_model.model."
    else:
        return ()
    trained, frozen = trained_names(unwrapped), frozen_names(unwrapped, tied)
    merged = merged_names(unwrapped)
    # The tensors before the configs, since AdaLoRA changes its config as it picks them.
    picked = {name: adapter_tensors(unwrapped, tied, name, prefix) for name in adapters}
    trained = not_held(trained, tied, picked.values())
    by_name = {tensor.key: tensor for names in tied for tensor in names}
    folders = []
    for name, tensors in picked.items():
        config = copy.copy(unwrapped.peft_config[name])
        base = _base(unwrapped, config) if is_peft_model else unwrapped
        if config.base_model_name_or_path is None and is_peft_model:
            config.base_model_name_or_path = vars(base).get("name_or_path") or None
        changed = _changed_in_base(unwrapped, base, config, tied, frozen)
        if changes_base_unrepeatably(config):
            changed += adapted_weights(unwrapped, name)
            config.init_lora_weights = True  # so that loading leaves those weights alone
        more = dict.fromkeys(trained + not_held(changed, tied, [tensors]))
        if twice := [key for key in more if key in merged]:
            raise CheckpointError(
                f"The adapter's file must hold {listed(twice)}, but the adapter is merged into "
                "that, and loading would add it again. Call unmerge_adapter() first, or save "
                f"merge_and_unload(). {OR_STATE_DICT}"
            )
        tensors += [replace(by_name[key], key=prefix + key) for key in more]
        files = (
            _config_files(config, base)
            if is_peft_model
            else files_written_by(config.save_pretrained) | generation_files(unwrapped)
        )
        is_on_top = name == "default" or (len(adapters) == 1 and not is_peft_model)
        place = "" if is_on_top else name
        folders.append(Folder(tensors, files, "adapter_model", place, is_adapter=True))
    return folders


def not_held(
    names: Iterable[str], tied: TiedTensors, adapters: Iterable[Sequence[LazyTensor]]
) -> list[str]:
    """Return the `names` in the state dict from which no tensor of `adapters` is made."""
    used = {source.key for each in adapters for tensor in each for source in read_by(tensor)}
    lacking = {t.key for each in tied if used.isdisjoint(t.key for t in each) for t in each}
    return [name for name in names if name in lacking]


def _base(model: Any, config: Any) -> Any:
    return model.base_model if config.is_prompt_learning else model.base_model.model


def _changed_in_base(
    model: nn.Module, base: nn.Module, config: Any, tied: TiedTensors, frozen: set[str]
) -> list[str]:
    if "" not in pretrained_models(base):
        return []
    path = next(path for path, module in named_modules(model) if module is base)
    return unpublished_names(base, path, config, tied, frozen)


def adapter_tensors(
    unwrapped: Any, tied: TiedTensors, name: str, prefix: str = ""
) -> list[LazyTensor]:
    """Return the tensors that peft picks for the adapter `name`, under peft's keys."""
    from peft import get_peft_model_state_dict

    def pick(state: dict[str, Tensor]) -> Mapping[str, Tensor]:
        _put_into(unwrapped, state)
        # peft looks up all of a trained module's keys, also extra state that is no tensor.
        pickles = {
            key: _Pickle(state.pop(key + PICKLED_SUFFIX, None))
            for path, module in named_modules(unwrapped)
            if type(module).get_extra_state is not nn.Module.get_extra_state
            and (key := join(path, EXTRA_STATE_KEY)) not in state
        }
        picked = {}
        chosen = get_peft_model_state_dict(unwrapped, state | pickles, adapter_name=name)
        for key, value in chosen.items():
            if not isinstance(value, _Pickle):
                picked[prefix + key] = value
            elif value.content is not None:
                picked[prefix + key + PICKLED_SUFFIX] = value.content
        return picked

    return converted([tensor for names in tied for tensor in names], pick)


def _put_into(unwrapped: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Put `state` in place of the copy's shards, since peft reads modules and runs encoders."""
    tables = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
    for module in unwrapped.modules():
        own = vars(module)  # its tables are still those of the model itself
        own.update(
            {name: type(own[name])(() if "forward" in name else own[name]) for name in tables}
        )
        own.pop("forward", None)  # like the forward hooks, it would gather the shards
    for slot in registered_slots(unwrapped):
        slot.put(state.get(slot.name, slot.tensor))


def _config_files(config: Any, base: nn.Module) -> dict[str, bytes]:
    """Return the adapter's config, with what a `PeftModel` adds to find its base's class again."""
    config.inference_mode = True
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    mapping = origin if config.task_type is None else None
    return files_written_by(
        lambda folder: config.save_pretrained(folder, auto_mapping_dict=mapping)
    )
