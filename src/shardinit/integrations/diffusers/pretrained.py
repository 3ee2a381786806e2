"""Run diffusers' own `from_pretrained` while recording. It ends in `load_file` or `torch.load`."""

from collections.abc import Callable
from typing import Any

from shardinit._torch import refresh_normed_weights_
from shardinit.formats import may_be_packed
from shardinit.integrations.diffusers import internals
from shardinit.integrations.loaders import (
    NO_DEVICE_MAP,
    NO_QUANTISER,
    Gates,
    bound,
    decoding,
    deferred_state_dict,
    gate,
    refuse,
    refuse_options,
    without_threads,
)
from shardinit.turns import running_alone

_REFUSED = {
    "device_map": NO_DEVICE_MAP,
    "quantization_config": NO_QUANTISER,
    "parallel_config": "Leave it out, and call model.enable_parallelism after materialize.",
    "use_flashpack": "Load the safetensors weights.",
}


def _from_pretrained(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    refuse_options(options, _REFUSED)
    options.pop("disable_mmap", None)  # nothing is mapped, and it would read each file whole
    with (
        running_alone(),
        gate(internals.MERGE_QUANTISATION, _refuse_quantised),
        gate(internals.LOAD_WEIGHTS, _load_files),
        without_threads(internals.THREAD_POOL),
    ):
        loaded = original(*args, **options)
    # The constructor computed these from parameters that diffusers had left without values.
    refresh_normed_weights_(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _load_files(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Decode all the files as one, since a weight's scales may be in another than the weight."""
    needed = "model", "state_dict", "resolved_model_file", "loaded_keys"
    call = bound(internals.LOAD_WEIGHTS, original, args, options, *needed)
    model, saved = call.arguments["model"], call.arguments["state_dict"]
    if saved is not None and not may_be_packed(saved):
        return original(*args, **options)
    paths = call.arguments["resolved_model_file"]
    saved = deferred_state_dict(paths)
    with decoding(model, saved) as state:
        internals.RENAME_OLD_KEYS.read(model)(state)
        call.arguments.update(state_dict=state, loaded_keys=list(state))
        return original(*call.args, **call.kwargs)


def _refuse_quantised(original: object, cls: type, saved: dict[str, Any], asked: object) -> None:
    method = saved.get("quant_method")
    refuse(f"weights that are quantised with {method} cannot be deferred. {NO_QUANTISER}")


# A pipeline loads each of its models through this gate too.
GATES = Gates({internals.FROM_PRETRAINED: _from_pretrained})
