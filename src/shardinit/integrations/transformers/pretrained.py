"""Run transformers' own `from_pretrained` while recording, on tensors that are not read."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from shardinit._torch import given_default_device, patched
from shardinit.errors import RecordingError
from shardinit.integrations.loaders import (
    NO_DEVICE_MAP,
    NO_QUANTISER,
    Gates,
    alone,
    alone_inside,
    bound,
    decoding,
    deferred_state_dict,
    gate,
    refuse,
    refuse_options,
)
from shardinit.integrations.transformers import internals
from shardinit.integrations.transformers.quantisation import (
    configs_of,
    forget_quantisation_,
    stated_by,
    stated_quantisation,
)
from shardinit.integrations.transformers.quantisers import as_plain, deferred_quantiser
from shardinit.integrations.transformers.resizing import summing_in_blocks
from shardinit.internals import Target
from shardinit.recipe import Recipe, saved_in
from shardinit.recording import view_of
from shardinit.turns import running_alone

_SHARD = "Leave it out, and call shardinit.shard(model, DistributedConfig(...)) after defer."
_REFUSED = {
    "device_map": NO_DEVICE_MAP,
    "gguf_file": "Open it outside defer once, and load what save_pretrained then writes.",
    **dict.fromkeys(["distributed_config", "device_mesh", "tp_plan", "tp_size"], _SHARD),
}


def _from_pretrained(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if reason := internals.why_too_old():
        refuse(reason)
    refuse_options(options, _REFUSED)
    replacements: dict[Target, Callable[..., Any]] = {
        internals.GET_QUANTISER: _get_quantiser,
        internals.IS_FSDP: lambda: False,
        internals.RANK_FILES: _refuse_rank_files,
        internals.ARE_TIED_EQUAL: _are_equal,
    }
    with running_alone(), gate(internals.DEFAULT_DEVICE, _meta_or_none), ExitStack() as patches:
        for target, replacement in replacements.items():
            if target.is_present():
                patches.enter_context(patched(*target.place(), replacement))
        try:
            return _with_kernels_device(original(*args, **options))
        except OSError as error:  # it reports whatever stops its search for files as a wrong name
            if not isinstance(refusal := error.__cause__, RecordingError):
                raise
    raise refusal


class _CpuWhileDeferred:
    """The device for which `train()` and `eval()` choose kernels, since they refuse meta.

    Once the model has values it is false, and transformers asks the model.
    """

    type = "cpu"

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __bool__(self) -> bool:
        return (model := self._model()) is not None and model.device.type == "meta"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _with_kernels_device(result: Any) -> Any:
    model = result[0] if isinstance(result, tuple) else result  # with output_loading_info
    if getattr(model, "use_kernels", False):
        setattr(model, internals.KERNELS_DEVICE, _CpuWhileDeferred(model))
    return result


def _no_zero3(original: object) -> bool:
    """Report ZeRO-3 as off, so that transformers does not shard during construction."""
    return False


def _meta_or_none(original: object) -> torch.device | None:
    """Tell transformers when it builds on the meta device, so that it skips initialisation."""
    device = given_default_device()
    return device if device == torch.device("meta") else None


def _load_files(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Pass the files' contents as a state dict, so that transformers opens none of them."""
    needed = "model", "state_dict", "checkpoint_files"
    call = bound(internals.LOAD_WEIGHTS, original, args, options, *needed)
    if call.arguments["state_dict"] is None and (paths := call.arguments["checkpoint_files"]):
        call.arguments["state_dict"] = deferred_state_dict(paths)
    call.arguments["state_dict"] = as_plain(call.arguments["model"], call.arguments["state_dict"])
    model, saved = call.arguments["model"], call.arguments["state_dict"]
    stated = stated_quantisation(model)
    with ExitStack() as stack:
        if stated and stated.is_decoded:
            call.arguments["state_dict"] = stack.enter_context(decoding(model, saved, stated))
            forget_quantisation_(*configs_of(model))
        elif saved and not stated:  # else the user has asked transformers to dequantise
            call.arguments["state_dict"] = stack.enter_context(decoding(model, saved))
        # Without a pool, it runs each job when the result is needed, and keeps no future for it.
        stack.enter_context(patched(*internals.THREAD_POOL.place(), lambda **options: None))
        return original(*call.args, **call.kwargs)


def _get_quantiser(config: Any, asked: Any, device_map: Any, *args: Any, **options: Any) -> Any:
    if quantiser := deferred_quantiser(config, asked):
        return quantiser, config, device_map
    return _only_dequantising(config, asked, device_map, *args, **options)


def _only_dequantising(config: Any, asked: Any, device_map: Any, *args: Any, **options: Any) -> Any:
    """Refuse a quantiser unless it only dequantises. `_load_files` decodes our formats."""
    from transformers.quantizers.auto import get_hf_quantizer

    saved = stated_by(config)
    if saved and saved.is_decoded:
        return None, config, device_map
    if saved and not getattr(asked, "dequantize", False):
        refuse(f"weights that are quantised with {saved.method} cannot be deferred. {NO_QUANTISER}")
    return get_hf_quantizer(config, asked, device_map, *args, **options)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare tied weights, without reading those that a pickle holds once under two names."""
    one, other = Recipe(view_of(first)), Recipe(view_of(second))
    is_one = saved_in(one.view) == saved_in(other.view) and one.digest() == other.digest()
    return is_one or torch.equal(first, second)


def _refuse_rank_files(folder: object, *args: Any, **options: Any) -> None:
    refuse(
        f"from_pretrained cannot be deferred on {folder}, which has a file for each rank. Build "
        "the model with from_config, and call shardinit.load(model, folder)."
    )


GATES = Gates(
    {
        internals.FROM_PRETRAINED: _from_pretrained,
        internals.LOAD_WEIGHTS: _load_files,
        internals.INIT_NEW_ROWS: summing_in_blocks,
        internals.IS_ZERO3: _no_zero3,
        internals.FROM_CONFIG: alone,
        internals.GUARD_INIT: alone_inside,
        internals.NO_INIT: alone_inside,
        internals.NO_TIES: alone_inside,
    }
)
