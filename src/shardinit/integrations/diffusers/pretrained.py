"""Run diffusers' own `from_pretrained` while recording. It ends in `load_file` or `torch.load`."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from shardinit._torch import refresh_normed_weights_
from shardinit.integrations.loaders import (
    NO_DEVICE_MAP,
    NO_QUANTISER,
    gate,
    refuse,
    refuse_options,
    without_threads,
)
from shardinit.turns import running_alone

MODULE = "diffusers.models.modeling_utils"
_REFUSED = {
    "device_map": NO_DEVICE_MAP,
    "quantization_config": NO_QUANTISER,
    "parallel_config": "Leave it out, and call model.enable_parallelism after materialize.",
    "use_flashpack": "Load the safetensors weights.",
}


def deferring_loads(library: Any) -> AbstractContextManager[object]:
    """`library` is `MODULE`. A pipeline loads each of its models through this gate too."""
    return gate(library.ModelMixin.from_pretrained, _from_pretrained)


def _from_pretrained(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    refuse_options(options, _REFUSED)
    options.pop("disable_mmap", None)  # nothing is mapped, and it would read each file whole
    quantizers = sys.modules[MODULE].DiffusersAutoQuantizer
    with (
        running_alone(),
        gate(quantizers.merge_quantization_configs, _refuse_quantised),
        without_threads(sys.modules["diffusers.models.model_loading_utils"]),
    ):
        loaded = original(*args, **options)
    # The constructor computed these from parameters that diffusers had left without values.
    refresh_normed_weights_(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _refuse_quantised(original: object, cls: type, saved: dict[str, Any], asked: object) -> None:
    method = saved.get("quant_method")
    refuse(f"weights that are quantised with {method} cannot be deferred. {NO_QUANTISER}")
