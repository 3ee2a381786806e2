"""Run transformers' own `from_pretrained` while recording, on tensors that are not read."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardinit._torch import given_default_device, patched, rerouted
from shardinit.errors import RecordingError
from shardinit.integrations.loaders import (
    NO_DEVICE_MAP,
    NO_QUANTISER,
    alone,
    decoding,
    deferred_contents,
    gate,
    refuse,
    refuse_options,
    without_threads,
)
from shardinit.integrations.transformers.quantisation import (
    forget_quantisation_,
    is_float8,
    quantisation_of,
    stated_quantisation,
)
from shardinit.integrations.transformers.resizing import summing_in_blocks
from shardinit.integrations.transformers.versions import why_too_old
from shardinit.recipe import Recipe, saved_in
from shardinit.recording import view_of
from shardinit.turns import running_alone

MODULE = "transformers.modeling_utils"
_SHARD = "Leave it out, and call shardinit.shard(model, DistributedConfig(...)) after defer."
_REFUSED = {
    "device_map": NO_DEVICE_MAP,
    "gguf_file": "Open it outside defer once, and load what save_pretrained then writes.",
    **dict.fromkeys(["distributed_config", "device_mesh", "tp_plan", "tp_size"], _SHARD),
}


@contextmanager
def deferring_loads(library: Any) -> Iterator[None]:
    """`library` is `MODULE`. `load_adapter` reads its files through the second gate too."""
    model_class = library.PreTrainedModel
    with ExitStack() as gates:
        gates.enter_context(gate(model_class.from_pretrained, _from_pretrained))
        # Or transformers would shard each module as it is built, which cannot be recorded.
        gates.enter_context(gate(library.is_deepspeed_zero3_enabled, lambda original: False))
        if why_too_old() is None:
            gates.enter_context(gate(model_class._from_config, alone))
            gates.enter_context(gate(model_class._load_pretrained_model, _load_files))
            resizing = model_class._init_added_embeddings_weights_with_mean
            gates.enter_context(gate(resizing, summing_in_blocks))
        yield


def _from_pretrained(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if reason := why_too_old():
        refuse(reason)
    refuse_options(options, _REFUSED)
    library: Any = sys.modules[MODULE]
    replacements: dict[str, Callable[..., Any]] = {
        "get_hf_quantizer": _only_dequantising,
        "is_fsdp_enabled": lambda: False,  # or only rank 0 would get values, to broadcast them
        "_get_resolved_distributed_checkpoint_files": _refuse_rank_files,
        "_tied_params_are_equal": _are_equal,
    }
    with running_alone(), ExitStack() as patches:
        patches.enter_context(
            rerouted(library.get_torch_context_manager_or_global_device, _meta_or_none)
        )
        for name in replacements.keys() & vars(library).keys():
            patches.enter_context(patched(library, name, replacements[name]))
        try:
            return original(*args, **options)
        except OSError as error:  # it reports whatever stops its search for files as a wrong name
            if not isinstance(refusal := error.__cause__, RecordingError):
                raise
    raise refusal


def _meta_or_none() -> torch.device | None:
    """transformers builds on the meta device, asks, and then initialises only what it did not load.

    It asks a new tensor, which in a recording claims to be on the CPU.
    """
    device = given_default_device()
    return device if device == torch.device("meta") else None


def _load_files(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Given a state dict, transformers opens no file."""
    call = inspect.signature(original).bind(*args, **options)  # positions differ between releases
    if call.arguments["state_dict"] is None and (paths := call.arguments["checkpoint_files"]):
        call.arguments["state_dict"] = {
            key: tensor for path in paths for key, tensor in deferred_contents(path).items()
        }
    model, saved = call.arguments["model"], call.arguments["state_dict"]
    stated = stated_quantisation(model)
    with ExitStack() as stack:
        if is_float8(stated):
            call.arguments["state_dict"] = stack.enter_context(decoding(model, saved, stated))
            forget_quantisation_(model)
        elif saved and not stated:  # else the user has asked transformers to dequantise
            call.arguments["state_dict"] = stack.enter_context(decoding(model, saved))
        stack.enter_context(without_threads(sys.modules["transformers.core_model_loading"]))
        return original(*call.args, **call.kwargs)


def _only_dequantising(config: Any, asked: Any, device_map: Any, *args: Any, **options: Any) -> Any:
    """Float8 gets no quantiser: `_load_files` decodes it, on every machine."""
    from transformers.quantizers.auto import get_hf_quantizer

    saved = quantisation_of(config) or quantisation_of(config.get_text_config(decoder=True))
    if asked is not None and not (saved and getattr(asked, "dequantize", False)):
        refuse(f"from_pretrained(quantization_config=...) cannot be deferred. {NO_QUANTISER}")
    if is_float8(saved):
        return None, config, device_map
    if saved and asked is None:
        method = saved.get("quant_method")
        name = getattr(method, "value", method)
        refuse(f"weights that are quantised with {name} cannot be deferred. {NO_QUANTISER}")
    return get_hf_quantizer(config, asked, device_map, *args, **options)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """A pickle has a tied tensor under each name. Nothing need be read to see that it is one."""
    one, other = Recipe(view_of(first)), Recipe(view_of(second))
    is_one = saved_in(one.view) == saved_in(other.view) and one.digest() == other.digest()
    return is_one or torch.equal(first, second)


def _refuse_rank_files(folder: object, *args: Any, **options: Any) -> None:
    refuse(
        f"from_pretrained cannot be deferred on {folder}, which has a file for each rank. Build "
        "the model with from_config, and call shardinit.load(model, folder)."
    )
