"""The folder that transformers' `save_pretrained` writes."""

import copy
import json
import logging
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.transformers import internals
from shardinit.integrations.transformers.conversion import for_publishing, misrouted
from shardinit.integrations.transformers.outline import pretrained_models
from shardinit.integrations.transformers.quantisation import forget_quantisation_
from shardinit.integrations.transformers.reopening import reopened
from shardinit.messages import listed
from shardinit.model import is_extra_state
from shardinit.recording import converted
from shardinit.saving import OR_STATE_DICT, Folder, TiedTensors, shapes_of
from shardinit.sources import LazyTensor

CLASHES = ("adapter_config.json",)  # `from_pretrained` would apply that adapter

logger = logging.getLogger("shardinit")


def make_folders(
    model: nn.Module, tied: TiedTensors, is_export: bool, dtype: torch.dtype | None
) -> Sequence[Folder]:
    """Return the folder of a `PreTrainedModel`. One with adapters is left to peft.

    An export has every tensor, converted only if `from_pretrained` needs that.
    """
    if (unwrapped := pretrained_models(model).get("")) is None:
        return ()
    if reason := internals.why_too_old():
        raise CheckpointError(f"{reason}\n{OR_STATE_DICT}")
    if is_export:
        files = _exported_configs(unwrapped, tied, dtype)
        return [Folder(for_publishing(unwrapped, _untied(unwrapped, tied)), files, clashes=CLASHES)]
    if internals.HAS_ADAPTERS.read(unwrapped):
        return ()
    if getattr(unwrapped, "hf_quantizer", None) is not None:
        raise CheckpointError(
            f"This {type(unwrapped).__name__} is quantised, and only its quantiser knows the "
            "format. Use its save_pretrained, or torch.distributed.checkpoint."
        )
    from transformers.core_model_loading import revert_weight_conversion

    config, built = reopened(unwrapped, _config_to_save(unwrapped, dtype), shapes_of(tied))
    ignored = internals.NEVER_SAVED.read(unwrapped) or ()
    kept = [tensor for tensor in _untied(built, tied) if tensor.key not in ignored]
    weights = [tensor for tensor in kept if not is_extra_state(tensor.key)]
    tensors = converted(weights, lambda state: revert_weight_conversion(unwrapped, state))
    if lost := misrouted(built, tensors):
        if misrouted(built, weights):
            raise CheckpointError(
                f"from_pretrained would not find the places of {listed(lost)} in a "
                f"{type(built).__name__}: the class renames keys in a way that transformers cannot "
                f"undo. {OR_STATE_DICT}"
            )
        tensors = weights
    tensors += [tensor for tensor in kept if is_extra_state(tensor.key)]  # loaded by its own name
    return [Folder(tensors, _small_files(unwrapped, config), clashes=CLASHES)]


def files_written_by(write: Callable[[str], object]) -> dict[str, bytes]:
    """Return the files that `write` puts into a folder, by name."""
    with tempfile.TemporaryDirectory() as folder:
        write(folder)
        return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def generation_files(model: Any) -> dict[str, bytes]:
    """Return the generation config. Unlike its `save_pretrained`, this takes unused settings."""
    if not model.can_generate():
        return {}
    config = copy.copy(model.generation_config)
    vars(config).pop("compile_config", None)  # it is for this process
    type(config).from_dict(json.loads(text := config.to_json_string()))  # raises as loading would
    return {"generation_config.json": text.encode()}


def _small_files(model: Any, config: Any) -> dict[str, bytes]:
    """Return the configs, and the code of a model that is not part of the library."""
    from transformers.dynamic_module_utils import custom_object_save

    code = {}
    if internals.AUTO_CLASS.read(model) is not None:  # this also names the code in the config
        code = files_written_by(lambda folder: custom_object_save(model, folder, config=config))
    return code | files_written_by(config.save_pretrained) | generation_files(model)


def _exported_configs(model: Any, tied: TiedTensors, dtype: torch.dtype | None) -> dict[str, bytes]:
    """Return an export's config, and the generation config unless that follows from it."""
    config = _config_to_save(model, dtype)
    try:
        config, _ = reopened(model, config, shapes_of(tied))
    except Exception as error:  # also from the user's class. `checkpoint=` needs no config.
        reason = str(error).removesuffix(OR_STATE_DICT).strip()
        logger.warning("Load this export with checkpoint=, not with from_pretrained. %s", reason)
    files = {"config.json": config.to_json_string().encode()}
    own = model.generation_config if model.can_generate() else None
    if own is not None and own != type(own).from_model_config(model.config):
        files |= generation_files(model)
    return files


def _config_to_save(model: Any, dtype: torch.dtype | None) -> Any:
    """Return a copy of the model's config that describes the model's own weights."""
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype or model.dtype
    forget_quantisation_(config)  # it describes the publisher's weights
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if each is None:
            continue
        if dtype is not None:
            each.dtype = dtype
        for name, kinds in vars(each).items():  # after a cut that set only the depth
            if name in ("layer_types", "mlp_layer_types") and isinstance(kinds, list):
                del kinds[vars(each).get("num_hidden_layers") or len(kinds) :]
    return config


def _untied(model: Any, tied: TiedTensors) -> list[LazyTensor]:
    """Return the tensors under those of their names that `from_pretrained` does not tie."""
    declared = model.get_expanded_tied_weights_keys(all_submodels=True)
    return [
        tensor
        for names in tied
        for tensor in [each for each in names if each.key not in declared] or names[:1]
    ]
