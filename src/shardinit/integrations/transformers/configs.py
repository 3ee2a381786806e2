"""Build a transformers model from its config."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardinit.errors import ConfigError
from shardinit.formats import is_hub_name
from shardinit.integrations.transformers import internals
from shardinit.messages import did_you_mean
from shardinit.storage import is_url

_MAX_CONFIG_BYTES = 16 * 2**20
_BAD_TEXT = (json.JSONDecodeError, UnicodeDecodeError)
_FORMS = (
    "MODEL is a transformers config (a file, a folder or a hub name), or package.module:function."
)


def builder_from_config(source: str, dtype: torch.dtype | None) -> Callable[[], nn.Module]:
    """Return a function that builds `architectures[0]` of a config file, folder or hub name.

    The model has `dtype`, else the config's. No code from the hub runs.
    """
    config = _load(source)
    if not config.architectures:
        raise ConfigError(
            f'{source} names no model class. Add one, as in "architectures": ["LlamaForCausalLM"].'
        )
    import transformers

    name = config.architectures[0]
    model_class = getattr(transformers, name, None)
    base = transformers.PreTrainedModel
    if not (isinstance(model_class, type) and issubclass(model_class, base)):
        raise ConfigError(
            f"{source}: transformers {transformers.__version__} has no model class {name!r}."
            f"{did_you_mean(name, dir(transformers))} For your own code, pass module:function."
        )
    build = internals.FROM_CONFIG.read(model_class)
    return partial(build, config, dtype=dtype or config.dtype or torch.float32)


def _load(source: str) -> Any:
    if is_url(source):
        raise ConfigError(f"{source} is a URL. Download the config first. {_FORMS}")
    path = Path(source).expanduser()
    if not is_hub_name(source):
        path = path / "config.json" if path.is_dir() else path
        if not path.is_file():
            raise ConfigError(f"{path} does not exist. {_FORMS}")
        if (size := path.stat().st_size) > _MAX_CONFIG_BYTES:
            raise ConfigError(
                f"{path} is no config: it has {size:,} bytes, and a config has at most "
                f"{_MAX_CONFIG_BYTES // 2**20} MiB. Pass the model's folder, or its config.json."
            )
    try:
        from transformers import AutoConfig
    except ImportError as error:
        raise ConfigError(
            f"To read the config {source}, run: pip install 'shardinit[transformers]'"
        ) from error
    try:
        where = source if is_hub_name(source) else path
        return AutoConfig.from_pretrained(where, trust_remote_code=False)
    except Exception as error:  # from the hub, the JSON parser or the config's own checks
        if is_hub_name(source):
            message = f"{source} is no file or folder here, and the hub gave no usable config"
        else:
            message = f"Cannot read the transformers config {source}"
        cause = error.__context__ if isinstance(error.__context__, _BAD_TEXT) else None
        detail = f"it is not valid JSON: {cause}." if cause else error  # the cause has the line
        advice = "" if path.suffix == ".json" else f"\n{_FORMS}"
        raise ConfigError(f"{message}: {detail}{advice}") from error
