"""The folders that peft's `save_pretrained` writes: the adapters, without the base model."""

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardinit._torch import EXTRA_STATE_KEY
from shardinit.integrations.transformers import (
    HAS_ADAPTERS,
    files_written_by,
    generation_files,
    pretrained_models,
    unwrapped_copy,
)
from shardinit.model import PICKLED_SUFFIX, join, named_modules, registered_slots
from shardinit.recording import converted
from shardinit.saving import Folder, TiedTensors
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
    if isinstance(dict(named_modules(model))[""], library.PeftModel):
        unwrapped: Any = unwrapped_copy(model)
        return [  # the tensors first, since AdaLoRA changes its config as it picks them
            _folder(adapter_tensors(unwrapped, tied, name), _config_files(unwrapped, name), name)
            for name in unwrapped.peft_config
        ]
    unwrapped = pretrained_models(model).get("")
    names = (
        unwrapped.active_adapters()
        if unwrapped is not None and HAS_ADAPTERS.read(unwrapped)
        else ()
    )
    return [
        _folder(
            adapter_tensors(unwrapped, tied, name, prefix="base_model.model."),
            files_written_by(unwrapped.peft_config[name].save_pretrained)
            | generation_files(unwrapped),
            name if len(names) > 1 else "default",
        )
        for name in names
    ]


def _folder(tensors: Sequence[LazyTensor], files: Mapping[str, bytes], name: str) -> Folder:
    subfolder = "" if name == "default" else name
    return Folder(tensors, files, stem="adapter_model", subfolder=subfolder, is_adapter=True)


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


def _config_files(model: Any, name: str) -> dict[str, bytes]:
    """Return the adapter's config, with what a `PeftModel` adds to find its base model again."""
    config = copy.copy(model.peft_config[name])
    base = model.base_model if config.is_prompt_learning else model.base_model.model
    config.inference_mode = True
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    mapping = origin if config.task_type is None else None
    return files_written_by(
        lambda folder: config.save_pretrained(folder, auto_mapping_dict=mapping)
    )
