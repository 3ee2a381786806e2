"""What an adapter must hold beyond peft's choice, for its loader to make this model again.

peft's loader hands every key to `load_state_dict`, so a folder may hold tensors of the base too.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.exchange import Exchange
from shardinit.integrations.peft.edited_bases import edited_names
from shardinit.integrations.transformers import built_on_meta, is_built_from_config
from shardinit.model import join, named_modules, persistent_tensors, registered_slots
from shardinit.saving import OR_STATE_DICT, TiedTensors, list_lengths, shapes_of

# These subtract the first adapter from the base, by a random SVD or from data that is not saved.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga")
_HARMLESS_INITS = ("gaussian", "eva", "orthogonal")  # these leave the base alone


def trained_names(model: nn.Module) -> list[str]:
    """Return the names of what training changes: trainable parameters, and running statistics."""
    return [
        slot.name
        for slot in registered_slots(model)
        if slot.is_persistent
        and (
            slot.tensor.requires_grad
            if slot.kind == "parameter"
            else getattr(slot.module, "track_running_stats", False)
        )
    ]


def changes_base_unrepeatably(config: Any) -> bool:
    return str(getattr(config, "init_lora_weights", "")).startswith(_UNREPEATABLE_INITS)


def adapted_weights(model: nn.Module, adapter: str) -> list[str]:
    """Return the names of the base's weights that have the LoRA `adapter`."""
    layers = (m for _, m in named_modules(model) if adapter in getattr(m, "lora_A", ()))
    bases = {id(layer.get_base_layer()) for layer in layers}  # type: ignore[operator]
    return [s.name for s in registered_slots(model) if id(s.module) in bases and s.path == "weight"]


def merged_names(model: nn.Module) -> set[str]:
    """Return the names of the base's tensors that an adapter is merged into at the moment."""
    layers = (m for _, m in named_modules(model) if vars(m).get("merged_adapters"))
    bases = {id(layer.get_base_layer()) for layer in layers}  # type: ignore[operator]
    return {slot.name for slot in registered_slots(model) if id(slot.module) in bases}


def frozen_names(model: Any, tied: TiedTensors) -> set[str]:
    """Return the names that neither training nor an adapter has a reason to change."""
    changed = {*trained_names(model), *merged_names(model)}
    for adapter, config in model.peft_config.items():
        init = getattr(config, "init_lora_weights", True)
        if isinstance(init, str) and init not in _HARMLESS_INITS:
            changed.update(adapted_weights(model, adapter))
    kept = {t.key for each in tied if changed.isdisjoint(t.key for t in each) for t in each}
    return kept.intersection(slot.name for slot in registered_slots(model))


def unpublished_names(
    base: Any, path: str, config: Any, tied: TiedTensors, frozen: Collection[str]
) -> list[str]:
    """Return the tensors that the base which `config` names cannot give.

    Those are new heads, tensors of other shapes, and those of `frozen` that have other values.
    `base` is a transformers model at `path`, and `tied` is the whole model's state dict.

    Raises:
        CheckpointError: If that base has another number of layers.
    """
    name = config.base_model_name_or_path
    if not name or not is_built_from_config(type(base)):
        return []
    published = _published_config(base, name)
    outline, shapes = built_on_meta(type(base), published), shapes_of(tied)
    built, is_replicated = persistent_tensors(outline), getattr(config, "layer_replication", None)
    theirs = {join(path, key): tuple(tensor.shape) for key, tensor in built.items()}
    ours = {key.replace(".base_layer.", "."): key for key in shapes}
    lengths = list_lengths(ours)
    for layers, length in list_lengths(theirs).items():
        if lengths.get(layers, length) != length and not is_replicated:
            raise CheckpointError(
                f"The adapter would reopen on another base: {layers} has {lengths[layers]} modules "
                f"here, and {length} in {name}. Save merge_and_unload() instead. Or set "
                "base_model_name_or_path in model.peft_config to a folder with this base, or to "
                f"'' if you will build the base yourself. {OR_STATE_DICT}"
            )
    new = {join(path, key) for key in _new_heads(base, published, built)}
    is_packed = getattr(base, "hf_quantizer", None) is not None
    if isinstance(exchange := tied[0][0].source, Exchange) and not (is_packed or is_replicated):
        compared = {key: own for key, own in ours.items() if own in frozen and key not in new}
        edited = set(edited_names(outline, path, config, compared, exchange))
    else:
        edited = set()
    # Under all their names, since transformers' loader of adapters would untie the others.
    return [t.key for each in tied if any(t.key in edited for t in each) for t in each] + [
        ours[key]
        for key, shape in theirs.items()
        if key in ours and (key in new or (shapes[ours[key]] != shape and not is_packed))
    ]


def _published_config(base: Any, name: str) -> Any:
    """Return the config of `name` if this machine has it, and else the one that `base` has."""
    cls = type(base.config)
    try:
        found, _ = cls.get_config_dict(name, local_files_only=True)
    except OSError:
        return base.config
    if found.get("model_type") != cls.model_type:
        return base.config
    published = cls.from_dict(found)
    for field, value in vars(base.config).items():  # a subclass may need fields of the user's own
        vars(published).setdefault(field, value)
    return published


def _new_heads(base: Any, published: Any, names: Collection[str]) -> list[str]:
    """Return the tensors of heads that the published class lacks, and that were drawn anew."""
    import transformers

    stated = (published.architectures or [type(base).__name__])[0]
    cls = getattr(transformers, stated, None)
    if cls is None or isinstance(base, cls) or cls.config_class is not type(published):
        return []
    if not hasattr(base, base.base_model_prefix):
        return []
    known = {base.base_model_prefix, *dict(built_on_meta(cls, published).named_children())}
    tied = base.all_tied_weights_keys
    return [name for name in names if name.partition(".")[0] not in known and name not in tied]
