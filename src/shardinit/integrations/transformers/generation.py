"""Give a model the generation config of the folder that it loads, as `from_pretrained` does."""

import copy
from typing import Any

from torch import nn

from shardinit.deferred import Attributes
from shardinit.errors import CheckpointError
from shardinit.formats import Checkpoint
from shardinit.integrations.transformers.outline import pretrained_models
from shardinit.model import named_modules

_NAME = "generation_config.json"


def saved_generation_config(model: nn.Module, checkpoint: Checkpoint) -> Attributes:
    """Return the new `generation_config` of the transformers model that `checkpoint` is for.

    What the user has set on a constructor's config stays, and so does what the folder leaves out.
    """
    paths = [path for path, inner in pretrained_models(model).items() if inner.can_generate()]
    if len(paths) != 1 or (saved := checkpoint.read_config(_NAME)) is None:
        return []
    owner: Any = dict(named_modules(model))[paths[0]]
    stated = checkpoint.read_config("config.json") or {}
    kinds = {each.get("model_type") for each in (stated, stated.get("text_config") or {})}
    if stated and owner.config.model_type not in kinds:  # it gives only a part, such as a tower
        return []
    own = owner.generation_config
    values = own.to_diff_dict()
    edits = {}
    if values.pop("_from_model_config", False):
        built = type(own).from_model_config(owner.config).to_dict()
        edits = {name: value for name, value in own.to_dict().items() if built.get(name) != value}
    try:
        config = type(own).from_dict(copy.deepcopy(values | saved | edits))
    except (TypeError, ValueError) as error:
        raise CheckpointError(
            f"{checkpoint.name}: transformers rejects its {_NAME}: {error}\nMend that, or pass the "
            "path of the weights' file or index, to load those alone."
        ) from error
    config.compile_config = own.compile_config
    return [(owner, "generation_config", config)]
