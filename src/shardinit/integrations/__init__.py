"""All that is specific to another library. Importing this imports none of those libraries.

A lower package that needs to know something of model libraries owns a list of implementers, and
this file fills those lists. To support another library, add its folder and its entries here.
In each folder, `internals.py` lists the library's names that we patch, or that are private.
"""

import importlib.util
from types import ModuleType

from shardinit import checks, materializing, model, parallel, recording, saving, training
from shardinit.integrations import (
    accelerate,
    diffusers,
    loaders,
    megatron,
    mindspeed,
    peft,
    sentence_transformers,
    torchao,
    torchrec,
    torchtitan,
    transformers,
    wrappers,
)
from shardinit.integrations.converting import converted_folders
from shardinit.integrations.mixins import FSDP2Mixin, WeightInitMixin

model.PATH_UNMANGLERS.append(transformers.plain_module_path)
model.MODULE_WRAPPERS.append(megatron.is_wrapper_of_model)
model.SHARD_DESCRIBERS.append(megatron.describe_shards)
recording.LIBRARY_PATCHES.extend(
    [
        loaders.GATES,
        accelerate.GATES,
        peft.GATES,
        transformers.GATES,
        diffusers.GATES,
        torchao.GATES,
        torchrec.GATES,
        megatron.GATES,
    ]
)
recording.LIBRARY_DECOMPOSITIONS.update(torchtitan.DECOMPOSITIONS)
checks.DESCRIBES_LAYOUT.append(torchrec.describes_layout)
parallel.TRANSLATORS.append(mindspeed.translate)
parallel.EP_FORWARD_KEYWORDS["ep_plan"] = mindspeed.expert_plan
parallel.SHARDERS.append(transformers.shard_by_config)
parallel.FLOAT32_FINDERS.append(transformers.float32_parameters)
parallel.IS_CACHE.append(transformers.is_cache)
parallel.ADAPTER_FINDERS.append(peft.adapted_experts)
materializing.TIES_IN_INIT.append(transformers.ties_in_init)
materializing.SETTINGS_READERS.extend(
    [transformers.saved_generation_config, transformers.configs_after_loading]
)
materializing.QUANTISATION_FINDERS.append(transformers.published_quantisation)
materializing.CONVERTERS.extend(
    [
        transformers.from_saved,
        diffusers.from_saved,
        torchrec.refuse_sharded,
        megatron.without_other_ranks_keys,
    ]
)
saving.FLOAT32_KEEPERS.extend([transformers.float32_names, diffusers.float32_names])
saving.UNWRAPPERS.extend([wrappers.wrapped_model, torchrec.wrapped_model])
saving.FOLDER_MAKERS.extend(
    [
        transformers.make_folders,
        diffusers.make_folders,
        peft.make_folders,
        sentence_transformers.make_folders,
    ]
)
training.PART_FINDERS.append(torchrec.sharded_parts)
training.STATE_KINDS.append(torchrec.state_of)


def __getattr__(name: str) -> ModuleType:
    """Import `shardinit.integrations.NAME`, and with it that library, on first use."""
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
