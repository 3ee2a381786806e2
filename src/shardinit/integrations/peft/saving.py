"""The folders that peft's `save_pretrained` writes: the adapters, without the base model."""

import copy
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from shardinit.integrations.transformers import (
    generation_texts,
    pretrained_models,
    texts_of,
    unwrapped_copy,
)
from shardinit.model import named_modules, registered_slots
from shardinit.recording import converted
from shardinit.saving import Folder
from shardinit.sources import LazyTensor


def pretrained_folders(model: nn.Module, tied: Sequence[Sequence[LazyTensor]]) -> Sequence[Folder]:
    """Nothing, unless `model` is a `PeftModel`, or a transformers model after `add_adapter`."""
    if (library := sys.modules.get("peft.peft_model")) is None:
        return ()
    if isinstance(dict(named_modules(model))[""], library.PeftModel):
        outline: Any = unwrapped_copy(model)
        return [  # the tensors first, since AdaLoRA changes its config as it picks them
            _folder(adapter_tensors(outline, tied, name), _config_texts(outline, name), name)
            for name in outline.peft_config
        ]
    outline = pretrained_models(model).get("")
    names = outline.active_adapters() if getattr(outline, "_hf_peft_config_loaded", False) else ()
    return [
        _folder(
            adapter_tensors(outline, tied, name, prefix="base_model.model."),
            texts_of(outline.peft_config[name].save_pretrained) | generation_texts(outline),
            name if len(names) > 1 else "default",
        )
        for name in names
    ]


def _folder(tensors: Sequence[LazyTensor], texts: Mapping[str, str], name: str) -> Folder:
    subfolder = "" if name == "default" else name
    return Folder(tensors, texts, stem="adapter_model", subfolder=subfolder, is_adapter=True)


def adapter_tensors(
    outline: Any, tied: Sequence[Sequence[LazyTensor]], name: str, prefix: str = ""
) -> list[LazyTensor]:
    """What peft picks for the adapter `name`, under the keys that it gives them."""
    from peft import get_peft_model_state_dict

    def pick(state: dict[str, Tensor]) -> Mapping[str, Tensor]:
        _put_into(outline, state)
        picked = get_peft_model_state_dict(outline, state, adapter_name=name)
        return {prefix + key: tensor for key, tensor in picked.items()}

    return converted([saved for names in tied for saved in names], pick)


def _put_into(outline: nn.Module, state: Mapping[str, Tensor]) -> None:
    """peft also reads modules, and runs prompt encoders. They must hold `state`, not shards."""
    tables = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
    for module in outline.modules():
        own = vars(module)  # its tables are still those of the model itself
        own.update(
            {name: type(own[name])(() if "forward" in name else own[name]) for name in tables}
        )
        own.pop("forward", None)  # like the forward hooks, it would gather the shards
    for slot in registered_slots(outline):
        slot.put(state.get(slot.name, slot.tensor))


def _config_texts(model: Any, name: str) -> dict[str, str]:
    """A `PeftModel` adds to the adapter's config what is needed to find the base model again."""
    config = copy.copy(model.peft_config[name])
    base = model.base_model if config.is_prompt_learning else model.base_model.model
    config.inference_mode = True
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = vars(base).get("name_or_path") or None
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    mapping = origin if config.task_type is None else None
    return texts_of(lambda folder: config.save_pretrained(folder, auto_mapping_dict=mapping))
