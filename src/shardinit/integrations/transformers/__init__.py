"""transformers' checkpoint layouts and configs. Importing this does not import transformers.

Users import only `TrainerMixin`. `defer`, `load`, `shard` and `save` reach the rest through the
lists in `shardinit.integrations`.
"""

from typing import TYPE_CHECKING

from shardinit.integrations.transformers.configs import builder_from_config
from shardinit.integrations.transformers.conversion import from_saved, unconverted_keys
from shardinit.integrations.transformers.distributed import shard_by_config
from shardinit.integrations.transformers.generation import saved_generation_config
from shardinit.integrations.transformers.hooks import is_cache, plain_module_path, ties_in_init
from shardinit.integrations.transformers.internals import HAS_ADAPTERS
from shardinit.integrations.transformers.outline import (
    float32_parameters,
    pretrained_models,
    unwrapped_copy,
)
from shardinit.integrations.transformers.pretrained import GATES
from shardinit.integrations.transformers.quantisation import (
    configs_after_loading,
    published_quantisation,
)
from shardinit.integrations.transformers.reopening import (
    built_on_meta,
    float32_names,
    is_built_from_config,
)
from shardinit.integrations.transformers.saving import (
    CLASHES,
    files_written_by,
    generation_files,
    make_folders,
)

if TYPE_CHECKING:
    from shardinit.integrations.transformers.trainer import TrainerMixin

__all__ = ["TrainerMixin"]


def __getattr__(name: str) -> type:
    """`TrainerMixin` imports the Trainer and accelerate, so it is imported on first use."""
    if name == "TrainerMixin":
        from shardinit.integrations.transformers.trainer import TrainerMixin

        return TrainerMixin
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
