"""Turn any checkpoint that we read into the folder that its library opens.

A checkpoint that is laid out for publishing is copied key by key, with no model. A state dict of a
transformers model goes through its class, since the published keys and shapes may be others.
Either way, packed weights are decoded.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardinit.deferred import defer
from shardinit.dtypes import dtype_name, parse_float_dtype
from shardinit.errors import CheckpointError, ConfigError
from shardinit.formats import (
    CONFIG_FILES,
    STATE_DICT_METADATA,
    Checkpoint,
    stated_in,
    unpacked,
    with_extra_state_as_tensors,
    without_quantisation,
)
from shardinit.integrations import diffusers, transformers
from shardinit.materializing import Plan, load, plan_sources
from shardinit.model import is_extra_state
from shardinit.ranks import Ranks
from shardinit.recipe import saved_in
from shardinit.saving import Folder, cast, folders_for, in_dtype, replayed_state_dict

ModelMaker = Callable[[torch.dtype | None], nn.Module]
"""Returns a deferred model, in the given dtype or else in its own."""

_CONFIGS = "config.json", "generation_config.json", "adapter_config.json"
_SIDE_SUFFIXES = ".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".md"
_MAX_SIDE_BYTES = 64 * 2**20


def converted_folders(
    checkpoint: Checkpoint, source: Path, make_model: ModelMaker | None, dtype: torch.dtype | None
) -> tuple[list[Folder], list[str]]:
    """Return what to write for `checkpoint`, and its keys that are left out. No weight is read.

    Args:
        checkpoint: The weights, open.
        source: Where they lie. If that is a local folder, its tokenizer and code come along.
        make_model: The model that the weights belong to. By default the folder's config names it.
        dtype: What floating-point tensors are cast to.
    """
    configs = {name: found for name in _CONFIGS if (found := checkpoint.read_config(name))}
    config = {} if "adapter_config.json" in configs else configs.get("config.json", {})
    needs_class = (
        "model_type" in config if checkpoint.is_state_dict else config.get("architectures")
    )
    if make_model is None and needs_class and (checkpoint.is_state_dict or dtype):
        make_model = _maker_from(config)
    if make_model is None and checkpoint.is_state_dict and "adapter_config.json" in configs:
        raise CheckpointError(
            f"{checkpoint.name} is the state dict of a model with adapters, and peft saves those "
            "under other keys. Pass --model with a function that builds that model."
        )
    files = {name: _json(content) for name, content in configs.items()} | _side_files(source)
    plain = _decoded(checkpoint, config, dtype, is_for_model=make_model is not None)
    if plain is not checkpoint or make_model is not None:
        files = {name: content for name, content in files.items() if name not in CONFIG_FILES}
    if plain is not checkpoint and config:
        configs["config.json"] = without_quantisation(config)
        files["config.json"] = _json(configs["config.json"])
    if make_model is None:
        return [_as_it_is(plain, configs, files, dtype)], []
    model = make_model(saved_dtype := _main_dtype(plain) or dtype)
    try:
        plan = plan_sources(model, checkpoint=checkpoint, seed=0)
        _widen_(model, plan)
        load(model, checkpoint)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}\nOn the command line, --prefix picks the keys under one name, such as "
            "`model`, and --model names the model."
        ) from error
    tied = [*cast([model], replayed_state_dict(model, seed=0), Ranks(), dtype)]
    entries = with_extra_state_as_tensors(checkpoint)
    tied += ([tensor] for key, tensor in entries.items() if is_extra_state(key))
    first, *others = folders_for(model, tied, dtype=dtype or saved_dtype)
    files = {name: content for name, content in files.items() if name not in _CONFIGS}
    return [replace(first, small_files={**files, **first.small_files}), *others], [*plan.unused]


def _decoded(
    checkpoint: Checkpoint,
    config: Mapping[str, Any],
    dtype: torch.dtype | None,
    *,
    is_for_model: bool,
) -> Checkpoint:
    """Return `checkpoint` with plain weights in `dtype`, or else in that of its other tensors.

    With no config to say that they are packed, a state dict's codes and those of an unknown method
    may be a model's own, and stay as they are.
    """
    stated = stated_in(config)
    if stated is None and (checkpoint.is_state_dict or is_for_model):
        return checkpoint
    result = unpacked(checkpoint.tensors, (), stated)
    if stated and result.refusal and not is_for_model:
        raise CheckpointError(f"{checkpoint.name}: {result.refusal}")
    if result.refusal or not (stated or result.packed_keys):
        return checkpoint
    rest = {key: t for key, t in result.tensors.items() if t is checkpoint.tensors.get(key)}
    named = parse_float_dtype(str(config.get("dtype") or config.get("torch_dtype")))
    dtype = dtype or named or _main_dtype(replace(checkpoint, tensors=rest)) or torch.bfloat16
    tensors = {key: rest.get(key) or replace(t, dtype=dtype) for key, t in result.tensors.items()}
    return replace(checkpoint, tensors=tensors)


def _maker_from(config: Mapping[str, Any]) -> ModelMaker:
    def make(dtype: torch.dtype | None) -> nn.Module:
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "config.json")).write_bytes(_json(config))
            try:
                return defer(transformers.builder_from_config(str(file), dtype))
            except ConfigError as error:
                text = str(error).replace(str(file), "the checkpoint's config.json")
                raise ConfigError(f"{text}\nName the model with --model.") from error

    return make


def _main_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    """Return the floating-point dtype of most elements, unless they are quantised."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in checkpoint.tensors.values():
        if tensor.dtype.is_floating_point:
            counts[tensor.dtype] += tensor.nbytes // tensor.dtype.itemsize
    return next((dtype for dtype, _ in counts.most_common(1) if dtype.itemsize > 1), None)


def _widen_(model: nn.Module, plan: Plan) -> None:
    """Give a tensor its saved dtype where the model's would round it, as a float32 router's."""
    wider = []
    for target, chosen in plan.sources:
        own, saved = target.tensor.dtype, {each.dtype for each in saved_in(chosen.recipe.view)}
        if len(saved) == 1 and all(d.is_floating_point and d.itemsize > 1 for d in (own, *saved)):
            (dtype,) = saved
            if torch.promote_types(own, dtype) != own:
                wider.append((target.slots[0], dtype))

    def widen(model: nn.Module) -> None:
        for slot, dtype in wider:
            slot.get().data = slot.get().data.to(dtype)

    if wider:
        defer(widen, model)


def _as_it_is(
    checkpoint: Checkpoint,
    configs: Mapping[str, Mapping[str, Any]],
    files: dict[str, bytes],
    dtype: torch.dtype | None,
) -> Folder:
    """Return the checkpoint's own keys, in the files that its library looks for."""
    tensors = list(with_extra_state_as_tensors(checkpoint).values())
    config = configs.get("config.json", {})
    if dtype is not None:
        is_float8 = any(t.dtype.is_floating_point and t.dtype.itemsize == 1 for t in tensors)
        if is_float8:
            raise CheckpointError(
                f"{checkpoint.name} has float8 tensors, and a cast would round any scales of "
                "theirs. Leave --dtype out, or pass --model to load them into that model."
            )
        tensors = [cast for (cast,) in in_dtype([[tensor] for tensor in tensors], dtype, set())]
        if stated := {key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in config}:
            files["config.json"] = _json({**config, **stated})
    metadata = {
        key: value
        for key, value in checkpoint.metadata.items()
        if key != "format" and not key.startswith(("shardinit_", "DCP_"))
    }
    if "adapter_config.json" in configs:
        is_adapter = all(key.startswith(("base_model.", "prompt_")) for key in checkpoint.tensors)
        if is_adapter:
            return Folder(tensors, files, "adapter_model", is_adapter=True, metadata=metadata)
        del files["adapter_config.json"]  # these are the base model's weights
    if "lora_adapter_metadata" in metadata:
        return Folder(tensors, files, "pytorch_lora_weights", is_adapter=True, metadata=metadata)
    if checkpoint.is_state_dict:
        metadata |= STATE_DICT_METADATA
    if "_diffusers_version" in config:
        stem, clashes = "diffusion_pytorch_model", diffusers.CLASHES
        return Folder(tensors, files, stem, metadata=metadata, clashes=clashes)
    return Folder(tensors, files, metadata=metadata, clashes=transformers.CLASHES if config else ())


def _side_files(folder: Path) -> dict[str, bytes]:
    """Return the configs, the tokenizer, the code and the model card of a local folder."""
    return {
        file.name: file.read_bytes()
        for file in (sorted(folder.iterdir()) if folder.is_dir() else ())
        if file.suffix in _SIDE_SUFFIXES
        and ".index." not in file.name
        and not file.name.startswith(".")
        and file.is_file()
        and file.stat().st_size <= _MAX_SIDE_BYTES
    }


def _json(content: Mapping[str, Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"
