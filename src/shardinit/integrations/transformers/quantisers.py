"""The quantisers that `from_pretrained` runs while recording: bitsandbytes' 4-bit, and torchao."""

from typing import Any

from torch import Tensor, nn

from shardinit.integrations.loaders import refuse
from shardinit.integrations.transformers.quantisation import forget_quantisation_, stated_by

_USABLE = (
    "Pass BitsAndBytesConfig(load_in_4bit=True) or a TorchAoConfig, which each rank applies to "
    "its own shard."
)


def deferred_quantiser(config: Any, asked: Any) -> Any:
    """Return the quantiser for what the user `asked` or `config` states, or None for no such one.

    It is given plain weights to load. So `config` keeps only what says how to decode the files.
    """
    from transformers.quantizers import AutoHfQuantizer, AutoQuantizationConfig

    if isinstance(asked, dict):
        asked = AutoQuantizationConfig.from_dict(asked)
    saved = stated.method if (stated := stated_by(config)) else None
    if stated and saved == "bitsandbytes":
        asked = AutoHfQuantizer.merge_quantization_configs(dict(stated.settings), asked)
        forget_quantisation_(config)
    elif stated and not stated.is_decoded:
        return None  # it is refused by its name, unless transformers is asked to dequantise it
    method = asked and getattr(asked.quant_method, "value", asked.quant_method)
    if method == "bitsandbytes":
        if not asked.load_in_4bit:
            refuse(
                "Weights that are quantised with bitsandbytes in 8 bits cannot be deferred. Open "
                f"the plain model. {_USABLE}"
            )
        AutoHfQuantizer.from_config(asked).validate_environment()  # is it installed?
        from shardinit.integrations.bitsandbytes import DeferredQuantiser

        return DeferredQuantiser(asked, is_saved_in_4_bits=saved == "bitsandbytes")
    if method == "torchao":
        from shardinit.integrations.transformers.torchao_quantiser import TorchAoQuantiser

        quantiser = TorchAoQuantiser(asked, pre_quantized=False)
        quantiser.validate_environment()
        return quantiser
    if method and not (saved and getattr(asked, "dequantize", False)):
        refuse(
            f"from_pretrained(quantization_config=...) cannot be deferred for {method}. {_USABLE}"
        )
    return None


def as_plain(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the checkpoint `state` as the quantiser of `model` wants transformers to see it."""
    convert = getattr(vars(model).get("hf_quantizer"), "as_plain", None)
    return convert(state) if convert and state else state
