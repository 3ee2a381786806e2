"""The folder that diffusers' `save_pretrained` writes, or `save_lora_adapter` for adapters."""

import json
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.diffusers.internals import CONFIG, FLOAT32_ALWAYS
from shardinit.integrations.peft import (
    adapter_tensors,
    changes_base_unrepeatably,
    not_held,
    trained_names,
)
from shardinit.integrations.transformers import unwrapped_copy
from shardinit.messages import listed
from shardinit.model import named_modules
from shardinit.saving import (
    OR_STATE_DICT,
    Fields,
    Folder,
    Rebuilt,
    Shapes,
    TiedTensors,
    fitted_config,
    shapes_of,
)

# `checkpoint=` would prefer these, which an earlier export may have left, to the new weights.
CLASHES = ("model.safetensors", "model.safetensors.index.json")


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
        trained = trained_names(unwrapped)
        folders = [_lora_folder(unwrapped, tied, name, len(adapters) == 1) for name in adapters]
        if lacking := not_held(trained, tied, [folder.tensors for folder in folders]):
            raise CheckpointError(
                f"Training changes {listed(lacking)}, which diffusers' file of an adapter cannot "
                f"hold. Call fuse_lora() and unload_lora() first. {OR_STATE_DICT}"
            )
        return folders
    if vars(unwrapped).get("hf_quantizer") is not None:
        raise CheckpointError(
            f"This {type(unwrapped).__name__} is quantised, and only its quantiser knows the "
            "format. Use its save_pretrained, or torch.distributed.checkpoint."
        )
    files = {unwrapped.config_name: _config_file(unwrapped, shapes_of(tied))}
    tensors = [tensor for names in tied for tensor in names]  # diffusers ties nothing as it loads
    return [Folder(tensors, files, stem="diffusion_pytorch_model", clashes=CLASHES)]


def float32_names(model: nn.Module, names: Collection[str], dtype: torch.dtype) -> Iterator[str]:
    """Yield the names that `from_pretrained(torch_dtype=dtype)` would have in float32."""
    library = sys.modules.get(FLOAT32_ALWAYS.module)
    for path, module in named_modules(model) if library and dtype.itemsize < 4 else ():
        if library and isinstance(module, library.ModelMixin):
            found, head = FLOAT32_ALWAYS.read(module) or (), f"{path}." if path else ""
            kept = {found} if isinstance(found, str) else set(found)
            own = (name for name in names if name.startswith(head))
            yield from (name for name in own if kept.intersection(name[len(head) :].split(".")))


def _config_file(model: Any, shapes: Shapes) -> bytes:
    """Return a config from which the class builds this model again, or raise."""
    fields = dict(CONFIG.read(model))
    if getattr(model, "hf_quantizer", None) is None:  # then it describes the publisher's weights
        fields.pop("quantization_config", None)

    def text(changes: Fields) -> str:
        vars(model)[CONFIG.name] = type(CONFIG.read(model))(fields | dict(changes))
        return str(model.to_json_string())

    def rebuild(changes: Fields) -> Rebuilt:
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            built = type(model).from_config(json.loads(text(changes)))
        return Rebuilt.of(built, shapes)

    spell = "model.register_to_config({}={!r})".format
    return text(fitted_config(model, shapes, fields, rebuild, spell)[0]).encode()


def _lora_folder(model: Any, tied: TiedTensors, name: str, is_alone: bool) -> Folder:
    if changes_base_unrepeatably(settings := model.peft_config[name]):
        raise CheckpointError(
            f"init_lora_weights={settings.init_lora_weights!r} changed the base in a way that "
            f"loading cannot repeat. Call fuse_lora() and unload_lora() first. {OR_STATE_DICT}"
        )
    tensors = adapter_tensors(model, tied, name)
    config = json.dumps(settings.to_dict(), indent=2, sort_keys=True, default=sorted)
    return Folder(
        tensors,
        stem="pytorch_lora_weights",
        subfolder="" if is_alone or name == "default" else name,
        is_adapter=True,
        metadata={"lora_adapter_metadata": config},
    )
