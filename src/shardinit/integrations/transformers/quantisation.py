"""What a transformers config says about the quantisation of its checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from shardinit.formats import CONFIG_KEYS, Quantisation, stated_in


def quantisation_of(config: object) -> dict[str, Any]:
    """The `quantization_config` of `config` itself, or an empty one."""
    found: Any = next(filter(None, (getattr(config, key, None) for key in CONFIG_KEYS)), {})
    return found if isinstance(found, dict) else dict(found.to_dict())


def stated_by(*configs: object) -> Quantisation | None:
    """Return the first quantisation that `configs` or their parts, such as `text_config`, state."""
    found = ({CONFIG_KEYS[0]: quantisation_of(each)} for each in _with_parts(configs))
    return next(filter(None, map(stated_in, found)), None)


def stated_quantisation(model: nn.Module) -> Quantisation | None:
    """Return the quantisation of the first module whose config states one."""
    return stated_by(*configs_of(model))


def forget_quantisation_(*configs: object) -> None:
    """Make `configs` and their parts describe decoded weights."""
    for config in _with_parts(configs):
        for key in CONFIG_KEYS:  # some releases take even None for a quantised checkpoint
            vars(config).pop(key, None)


def configs_of(model: nn.Module) -> list[object]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found}.values())


def _with_parts(configs: Iterable[object]) -> Iterator[object]:
    for config in configs:
        if hasattr(type(config), "sub_configs"):  # custom code may leave a part out of that list
            yield config
            yield from _with_parts(list(vars(config).values()))
