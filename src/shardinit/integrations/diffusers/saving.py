"""The folder that diffusers' `save_pretrained` writes, or `save_lora_adapter` for adapters."""

import copy
import json
import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.peft import adapter_tensors
from shardinit.integrations.transformers import unwrapped_copy
from shardinit.model import named_modules
from shardinit.saving import Folder
from shardinit.sources import LazyTensor


def pretrained_folders(model: nn.Module, tied: Sequence[Sequence[LazyTensor]]) -> Sequence[Folder]:
    """Nothing, unless `model` is a `ModelMixin` with a config."""
    library = sys.modules.get("diffusers.models.modeling_utils")  # without it, there is none
    root = dict(named_modules(model))[""]
    if not (library and isinstance(root, library.ModelMixin) and hasattr(root, "save_config")):
        return ()
    outline: Any = unwrapped_copy(model)
    if adapters := list(vars(outline).get("peft_config", ())):
        return [_lora_folder(outline, tied, name, len(adapters) == 1) for name in adapters]
    if vars(outline).get("hf_quantizer") is not None:
        raise CheckpointError(
            f"This {type(outline).__name__} is quantised, and only its quantiser knows the format. "
            "Use its save_pretrained, or torch.distributed.checkpoint."
        )
    outline._internal_dict = copy.copy(outline._internal_dict)  # the next line writes to it
    texts = {outline.config_name: outline.to_json_string()}
    tensors = [saved for names in tied for saved in names]  # diffusers ties nothing as it loads
    return [Folder(tensors, texts, stem="diffusion_pytorch_model")]


def _lora_folder(
    model: Any, tied: Sequence[Sequence[LazyTensor]], name: str, is_alone: bool
) -> Folder:
    tensors = adapter_tensors(model, tied, name)
    config = json.dumps(model.peft_config[name].to_dict(), indent=2, sort_keys=True, default=sorted)
    return Folder(
        tensors,
        stem="pytorch_lora_weights",
        subfolder="" if is_alone or name == "default" else name,
        is_adapter=True,
        metadata={"lora_adapter_metadata": config},
    )
