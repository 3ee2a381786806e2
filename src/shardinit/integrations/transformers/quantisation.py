"""What a transformers config says about the quantisation of its checkpoint."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from shardinit.deferred import DELETED, Attributes
from shardinit.formats import (
    Checkpoint,
    Quantisation,
    is_quantisation_entry,
    may_be_packed,
    stated_in,
)
from shardinit.integrations.transformers.outline import pretrained_models
from shardinit.model import persistent_tensors

_PUBLISHED = "_shardinit_published_quantisation"  # of a module whose config once stated it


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


def published_quantisation(model: nn.Module) -> Quantisation | None:
    """Return what the model's config states, or stated until decoded weights were loaded."""
    earlier = (vars(module).get(_PUBLISHED) for module in model.modules())
    return stated_quantisation(model) or next(map(Quantisation, filter(None, earlier)), None)


def configs_after_loading(model: nn.Module, checkpoint: Checkpoint) -> Attributes:
    """Return what makes the configs describe plain weights, for transformers' `save_pretrained`.

    The modules keep what was stated, since a file that is loaded later may need it.
    """
    stated = stated_quantisation(model)
    if not (stated and stated.is_decoded and pretrained_models(model)):
        return []
    if may_be_packed(persistent_tensors(model)):  # the model itself is quantised
        return []
    settings, owners = dict(stated.settings), (m for m in model.modules() if "config" in vars(m))
    return [
        *((config, key, DELETED) for config, key in _entries(configs_of(model))),
        *((module, _PUBLISHED, settings) for module in owners),
    ]


def forget_quantisation_(*configs: object) -> None:
    """Make `configs` and their parts describe decoded weights."""
    for config, key in _entries(configs):
        del vars(config)[key]  # some releases take even None for a quantised checkpoint


def _entries(configs: Iterable[object]) -> list[tuple[Any, str]]:
    """Return each config or part of one that has an entry about quantisation, with its key."""
    parts = {id(config): config for config in _with_parts(configs)}.values()
    return [(c, key) for c in parts for key in vars(c) if is_quantisation_entry(key, vars(c)[key])]


def configs_of(model: nn.Module) -> list[object]:
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found}.values())


def _with_parts(configs: Iterable[object]) -> Iterator[object]:
    for config in configs:
        if hasattr(type(config), "sub_configs"):  # custom code may leave a part out of that list
            yield config
            yield from _with_parts(list(vars(config).values()))
