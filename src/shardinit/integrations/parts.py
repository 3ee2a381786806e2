"""Materialise a model a part at a time, for libraries that can shard only tensors with values."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from shardinit.deferred import is_deferred
from shardinit.formats import open_checkpoint
from shardinit.layout import ranks_of
from shardinit.materializing import load, materialize, plan_sources

_LOADING = ("checkpoint", "key_map", "allow_missing")
_SOURCES = (*_LOADING, "rules", "init")
_PLANNING = ("seed", "max_scratch_bytes")


def names_a_source(options: Mapping[str, Any]) -> bool:
    """Return whether these options of `materialize` apply even to a model that has values."""
    return any(options.get(name) not in (None, (), [], {}) for name in _SOURCES)


def without_sources(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those options of `materialize` that suit any model, such as the seed."""
    return {name: value for name, value in options.items() if name not in _SOURCES}


def part_materializer(
    model: nn.Module, options: Mapping[str, Any]
) -> Callable[[nn.Module], nn.Module]:
    """Return a function that gives any submodule the values of `materialize(model, **options)`.

    What is wrong with the model as a whole raises here on all ranks, before any part has memory.
    """
    if given := [f"{name}=" for name in ("rules", "init") if options.get(name) is not None]:
        raise ValueError(
            f"This setup materialises one module at a time, so it cannot take {' or '.join(given)}."
            " Write a function that initialises those tensors, and call "
            "shardinit.defer(function, model) first."
        )
    loading = {name: options[name] for name in _LOADING if name in options}
    planning = {name: options[name] for name in _PLANNING if name in options}
    group = options.get("process_group")
    with ranks_of(model.parameters(), [group]).on(options.get("device")).fail_together():
        if loading.get("checkpoint") is not None:
            loading["checkpoint"] = open_checkpoint(
                loading["checkpoint"], verify=options.get("verify", True)
            )
        plan_sources(model, **loading, **planning)
    if loading.get("checkpoint") is not None:
        load(model, **loading, process_group=group)  # now, since its keys name the whole model
    rest = {name: value for name, value in options.items() if name not in _LOADING}
    rest["progress"] = False  # or each part would have a bar

    def materialize_part(part: nn.Module) -> nn.Module:
        if part is model or is_deferred(part):  # the last call also drops the recipes of ties
            materialize(part, **rest)
        return part

    return materialize_part
