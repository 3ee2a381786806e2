"""transformers' quantiser for torchao. A recording follows torchao's conversions as they are."""

from typing import Any

from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer


class TorchAoQuantiser(TorchAoHfQuantizer):  # type: ignore[misc]
    """Also lets the Trainer take the weights that torchao has made for FSDP2, such as NF4.

    transformers goes by the name of the config, in which it looks for an 8.
    """

    _is_made_for_fsdp = False

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        kinds = {type(parameter) for parameter in model.parameters()}
        own = [kind for kind in kinds if kind.__module__.startswith("torchao.")]
        self._is_made_for_fsdp = all(hasattr(kind, "fsdp_pre_all_gather") for kind in own)
        return super()._process_model_after_weight_loading(model, **options)

    @property
    def is_trainable(self) -> bool:
        return self._is_made_for_fsdp or super().is_trainable
