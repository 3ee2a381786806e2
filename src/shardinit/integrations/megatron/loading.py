"""Tell the keys of other pipeline stages and experts from those of another architecture."""

from collections.abc import Collection, Container, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.integrations.megatron.shards import models_in
from shardinit.materializing import Conversion
from shardinit.messages import listed
from shardinit.model import global_names, join, named_modules, parents


def without_other_ranks_keys(
    model: nn.Module, saved: Conversion, wanted: Collection[str], /
) -> Conversion:
    """Leave out the tensors that belong on other ranks. The loader checks that the rest fit."""
    if not (models := list(models_in(model))):
        return saved
    renamed = global_names(model)
    held = {part for name in renamed.values() for part in (name, *parents(name))}
    modules = {join(at, name): each for at, one in models for name, each in named_modules(one)}
    prefixes = {prefix for prefix, _ in models}
    kept = {
        key: tensor
        for key, tensor in saved.tensors.items()
        if key in wanted or prefixes.isdisjoint(parents(key)) or not _is_away(key, held, modules)
    }
    if local := [key for key in kept if key in renamed and key not in held]:
        raise CheckpointError(
            f"The checkpoint has {listed(local)}, but the model keeps that under another key: "
            f"{local[0]} is its {renamed[local[0]]}. Tie the embeddings only if the saved model "
            "did. Rename other keys to those of sharded_state_dict(), or leave them out, as in "
            f"key_map={{{local[0]!r}: None}}."
        )
    return replace(saved, tensors=kept)


def _is_away(key: str, held: Container[str], modules: Mapping[str, Any]) -> bool:
    """Return whether the whole model has a place for `key` that this rank lacks."""
    if numbered := [name for name in (key, *parents(key)) if name.rpartition(".")[2].isdigit()]:
        layers, _, number = numbered[-1].rpartition(".")
        config = getattr(modules.get(layers.rpartition(".")[0]), "config", None)
        is_too_deep = layers in modules and config is not None and int(number) >= config.num_layers
        return numbered[0] not in held and not is_too_deep
    owner = next(name for name in parents(key) if name in modules)
    part = key.removeprefix(owner).removeprefix(".").partition(".")[0]
    # A stage leaves out a part, such as the last norm, by setting it to None or not at all.
    is_whole = all(getattr(modules[owner], end, True) for end in ("pre_process", "post_process"))
    return not is_whole and getattr(modules[owner], part, None) is None
