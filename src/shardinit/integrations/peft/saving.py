"""The folders that peft's `save_pretrained` writes: the adapters, without the base model."""

import copy
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardinit.adapters import Folder
from shardinit.checkpoint import Saved
from shardinit.integrations.transformers.outline import outline_of, pretrained_models
from shardinit.model import named_modules, registered_slots
from shardinit.recording import converted


def pretrained_folders(model: nn.Module, tied: Sequence[Sequence[Saved]]) -> Sequence[Folder]:
    """Nothing, unless `model` is a `PeftModel`, or a transformers model after `add_adapter`."""
    if (library := sys.modules.get("peft.peft_model")) is None:
        return ()
    outline: Any
    if isinstance(dict(named_modules(model))[""], library.PeftModel):
        outline, prefix = outline_of(model), ""
        configs = {name: _origin(outline, name) for name in outline.peft_config}
        main = "default"
    else:
        outline, prefix = pretrained_models(model).get(""), "base_model.model."
        if not getattr(outline, "_hf_peft_config_loaded", False):
            return ()
        configs = {name: {} for name in outline.active_adapters()}
        main = next(iter(configs)) if len(configs) == 1 else "default"
    return [
        Folder(
            adapter_tensors(outline, tied, name, prefix),
            _texts(outline.peft_config[name], **changes),
            stem="adapter_model",
            subfolder="" if name == main else name,
            is_one_file=True,
        )
        for name, changes in configs.items()
    ]


def adapter_tensors(
    outline: Any, tied: Sequence[Sequence[Saved]], name: str, prefix: str = ""
) -> list[Saved]:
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


def _origin(model: Any, name: str) -> dict[str, Any]:
    """What a `PeftModel` adds to an adapter's config, so that the base model can be found again."""
    config = model.peft_config[name]
    base = model.base_model if config.is_prompt_learning else model.base_model.model
    origin = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
    return {
        "base_name": vars(base).get("name_or_path") or None,
        "auto_mapping": origin if config.task_type is None else None,
    }


def _texts(
    config: Any, base_name: str | None = None, auto_mapping: dict[str, str] | None = None
) -> dict[str, str]:
    config = copy.copy(config)
    config.inference_mode = True
    if config.base_model_name_or_path is None:
        config.base_model_name_or_path = base_name
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=auto_mapping)
        return {path.name: path.read_text("utf-8") for path in Path(folder).iterdir()}
