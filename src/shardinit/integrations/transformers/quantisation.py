"""What a transformers config says about the quantisation of its checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from shardinit.formats import Quantisation, is_quantisation_entry, stated_in


def quantisation_of(config: object) -> dict[str, Any]:
    """The `quantization_config` of `config` itself, or an empty one."""
    found: Any = getattr(config, "quantization_config", None) or {}
    if getattr(found, "quant_method", None) == "compressed-tensors":  # it keeps a parsed config
        return dict(found.to_dict())
    return found if isinstance(found, dict) else vars(found)


def stated_by(*configs: object) -> Quantisation | None:
    """Return the first quantisation that `configs` or their parts, such as `text_config`, state."""
    found = (
        vars(each) | {"quantization_config": quantisation_of(each)} for each in _with_parts(configs)
    )
    return next(filter(None, map(stated_in, found)), None)


def stated_quantisation(model: nn.Module) -> Quantisation | None:
    """Return the quantisation of the first module whose config states one."""
    return stated_by(*configs_of(model))


def forget_quantisation_(*configs: object) -> None:
    """Make `configs` and their parts describe decoded weights."""
    for config in _with_parts(configs):
        fields = vars(config)
        for key in [key for key, value in fields.items() if is_quantisation_entry(key, value)]:
            del fields[key]  # some releases take even None for a quantised checkpoint


def configs_of(model: nn.Module) -> list[object]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found}.values())


def _with_parts(configs: Iterable[object]) -> Iterator[object]:
    for config in configs:
        if hasattr(type(config), "sub_configs"):  # custom code may leave a part out of that list
            yield config
            yield from _with_parts(list(vars(config).values()))
