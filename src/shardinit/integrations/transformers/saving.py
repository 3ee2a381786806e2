"""The folder that transformers' `save_pretrained` writes."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.transformers.configs import saved_config, untied
from shardinit.integrations.transformers.outline import pretrained_models
from shardinit.recording import converted
from shardinit.saving import Folder
from shardinit.sources import LazyTensor

CLASHES = ("adapter_config.json",)  # `from_pretrained` would apply that adapter


def pretrained_folders(model: nn.Module, tied: Sequence[Sequence[LazyTensor]]) -> Sequence[Folder]:
    """Nothing, unless `model` is a `PreTrainedModel`. One with adapters is left to peft."""
    outline = pretrained_models(model).get("")
    if outline is None or getattr(outline, "_hf_peft_config_loaded", False):
        return ()
    if getattr(outline, "hf_quantizer", None) is not None:
        raise CheckpointError(
            f"This {type(outline).__name__} is quantised, and only its quantiser knows the format. "
            "Use its save_pretrained, or torch.distributed.checkpoint."
        )
    from transformers.core_model_loading import revert_weight_conversion

    ignored = outline._keys_to_ignore_on_save or ()
    entries = [entry for entry in untied(outline, tied) if entry.key not in ignored]
    tensors = converted(entries, lambda state: revert_weight_conversion(outline, state))
    return [Folder(tensors, _texts(outline), clashes=CLASHES)]


def texts_of(write: Callable[[str], object]) -> dict[str, str]:
    """The files that `write` puts into a folder, by name."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return {path.name: path.read_text("utf-8") for path in sorted(Path(folder).iterdir())}


def generation_texts(model: Any) -> dict[str, str]:
    return texts_of(model.generation_config.save_pretrained) if model.can_generate() else {}


def _texts(model: Any) -> dict[str, str]:
    """The configs, and the code of a model that is not part of the library."""
    from transformers.dynamic_module_utils import custom_object_save

    config, code = saved_config(model), {}
    if model._auto_class is not None:  # this also names the code in the config
        code = texts_of(lambda folder: custom_object_save(model, folder, config=config))
    return code | texts_of(config.save_pretrained) | generation_texts(model)
