"""What a transformers config says about the quantisation of its checkpoint."""

from typing import Any

from torch import nn

from shardinit.formats import FLOAT8_METHODS


def quantisation_of(config: object) -> dict[str, Any]:
    """The `quantization_config` of `config`, or an empty one."""
    found = getattr(config, "quantization_config", None) or {}
    return found if isinstance(found, dict) else vars(found)


def is_float8(quantisation: dict[str, Any]) -> bool:
    return quantisation.get("quant_method") in FLOAT8_METHODS


def stated_quantisation(model: nn.Module) -> dict[str, Any]:
    """Return the `quantization_config` of the first module whose config has one."""
    return next(filter(None, map(quantisation_of, _configs(model))), {})


def forget_quantisation_(model: nn.Module) -> None:
    """Make the configs describe the decoded weights."""
    for config in _configs(model):
        if quantisation_of(config):
            del config.quantization_config


def _configs(model: nn.Module) -> list[Any]:
    return [vars(module).get("config") for module in model.modules()]
