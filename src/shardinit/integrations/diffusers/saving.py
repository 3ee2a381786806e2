"""The folder that diffusers' `save_pretrained` writes, or `save_lora_adapter` for adapters."""

import copy
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.diffusers.internals import CONFIG
from shardinit.integrations.peft import adapter_tensors
from shardinit.integrations.transformers import unwrapped_copy
from shardinit.model import named_modules
from shardinit.saving import Folder, TiedTensors

# `checkpoint=` would prefer these, which an earlier export may have left, to the new weights.
_CLASHES = ("model.safetensors", "model.safetensors.index.json")


def make_folders(
    model: nn.Module, tied: TiedTensors, is_export: bool, dtype: torch.dtype | None
) -> Sequence[Folder]:
    """Return the folders of a `ModelMixin` with a config. Its export is a plain state dict."""
    library = sys.modules.get("diffusers.models.modeling_utils")  # without it, there is none
    root = dict(named_modules(model))[""]
    is_ours = library and isinstance(root, library.ModelMixin) and hasattr(root, "save_config")
    if is_export or not is_ours:
        return ()
    unwrapped: Any = unwrapped_copy(model)
    if adapters := list(vars(unwrapped).get("peft_config", ())):
        return [_lora_folder(unwrapped, tied, name, len(adapters) == 1) for name in adapters]
    if vars(unwrapped).get("hf_quantizer") is not None:
        raise CheckpointError(
            f"This {type(unwrapped).__name__} is quantised, and only its quantiser knows the "
            "format. Use its save_pretrained, or torch.distributed.checkpoint."
        )
    vars(unwrapped)[CONFIG.name] = copy.copy(CONFIG.read(unwrapped))  # the next line writes to it
    files = {unwrapped.config_name: unwrapped.to_json_string().encode()}
    tensors = [tensor for names in tied for tensor in names]  # diffusers ties nothing as it loads
    return [Folder(tensors, files, stem="diffusion_pytorch_model", clashes=_CLASHES)]


def _lora_folder(model: Any, tied: TiedTensors, name: str, is_alone: bool) -> Folder:
    tensors = adapter_tensors(model, tied, name)
    config = json.dumps(model.peft_config[name].to_dict(), indent=2, sort_keys=True, default=sorted)
    return Folder(
        tensors,
        stem="pytorch_lora_weights",
        subfolder="" if is_alone or name == "default" else name,
        is_adapter=True,
        metadata={"lora_adapter_metadata": config},
    )
