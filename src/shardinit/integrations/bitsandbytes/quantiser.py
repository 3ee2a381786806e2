"""transformers' 4-bit quantiser, for `from_pretrained` inside `defer`.

transformers chooses the layers, and builds an empty `Linear4bit` for each. We set those aside while
it loads the plain model, and then give each the parts of the weight that was loaded in its place.
"""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

from shardinit._torch import parameter_dict
from shardinit.errors import CheckpointError
from shardinit.integrations.bitsandbytes.layers import BLOCK_SIZE, PARTS, ShardableLinear4bit
from shardinit.integrations.bitsandbytes.quantising import quantised_parts
from shardinit.integrations.bitsandbytes.saved import SavedWeight, take_saved_weights_
from shardinit.integrations.loaders import refuse
from shardinit.messages import listed
from shardinit.model import join, parameter_slots
from shardinit.recipe import direct_source, saved_in
from shardinit.recording import tensor_of, view_of
from shardinit.sources import LazyTensor, unreadable

_PLAIN_FOLDER = "Pass quantization_config with the folder of the plain model instead."


class DeferredQuantiser(Bnb4BitHfQuantizer):  # type: ignore[misc]
    """Makes `ShardableLinear4bit` layers, from plain weights or from those saved in 4 bits."""

    def __init__(self, quantization_config: Any, *, is_saved_in_4_bits: bool) -> None:
        super().__init__(quantization_config, pre_quantized=False)  # it gets plain weights to load
        self._is_saved_in_4_bits = is_saved_in_4_bits
        self._empty_layers: dict[str, Any] = {}
        self._saved: dict[LazyTensor, SavedWeight] = {}  # by the placeholder that is loaded

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **options: Any) -> None:
        plain = dict(model.named_modules())
        super()._process_model_before_weight_loading(model, *args, **options)
        self._empty_layers = {n: m for n, m in model.named_modules() if m is not plain.get(n, m)}
        for name, empty in self._empty_layers.items():
            layer = plain[name]
            if self._is_saved_in_4_bits and isinstance(layer, Conv1D):  # saved as a Linear's
                layer.weight = nn.Parameter(
                    layer.weight.new_empty(empty.out_features, empty.in_features)
                )
            model.set_submodule(name, layer)
        model.hf_quantizer = self

    def as_plain(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `state` with a plain placeholder in place of each 4-bit weight."""
        state = dict(state)
        weights = take_saved_weights_(state)
        if weights and not self._is_saved_in_4_bits:
            raise CheckpointError(
                f"bitsandbytes has quantised {listed(weights)}, but config.json does not say so. "
                "Put back its quantization_config."
            )
        for key, weight in weights.items():
            placeholder = unreadable(key, weight.shape, f"{key} is saved in 4 bits.")
            self._saved[placeholder], state[key] = weight, tensor_of(placeholder)
        return state

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        if not self._is_saved_in_4_bits:
            _check_can_be_quantised(model, list(self._empty_layers))
        for name, empty in self._empty_layers.items():
            plain = model.get_submodule(name)
            if layer := self._quantised(name, plain, empty):
                layer.bias = plain.bias
                model.set_submodule(name, layer.train(plain.training))
        misplaced = [
            name
            for name, parameter in model.named_parameters()
            if self._saved and any(map(self._saved.__contains__, saved_in(view_of(parameter))))
        ]
        if misplaced:
            refuse(
                f"bitsandbytes has saved {listed(misplaced)} in 4 bits, but transformers fuses or "
                f"converts those weights, or builds no 4-bit layer for them. {_PLAIN_FOLDER}"
            )
        self._empty_layers, self._saved = {}, {}
        self.pre_quantized = self._is_saved_in_4_bits
        return super()._process_model_after_weight_loading(model, **options)

    def _quantised(self, name: str, plain: Any, empty: Any) -> ShardableLinear4bit | None:
        """Return the 4-bit layer, or None for one that a 4-bit checkpoint has left plain."""
        weight, config = plain.weight.detach(), self.quantization_config
        if not self._is_saved_in_4_bits:
            flat = view_of((weight.T if isinstance(plain, Conv1D) else weight).reshape(-1))
            kind, nested = config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant
            parts = quantised_parts(join(name, "weight"), flat, kind, nested=nested)
            return ShardableLinear4bit.of(
                empty, parts, quant_type=kind, block_size=BLOCK_SIZE, dtype=weight.dtype
            )
        source = direct_source(view_of(weight))
        if source is None or (saved := self._saved.get(source)) is None:
            if isinstance(plain, Conv1D):
                refuse(f"The 4-bit checkpoint has no 4-bit weight for {name}. {_PLAIN_FOLDER}")
            return None
        return ShardableLinear4bit.of(
            empty,
            saved.parts,
            quant_type=saved.quant_type,
            block_size=saved.block_size,
            dtype=saved.dtype,
        )

    def get_state_dict_and_metadata(self, model: Any, *args: Any, **options: Any) -> Any:
        """Give `save_pretrained` the keys that bitsandbytes reads."""
        state = model.state_dict()
        for name, layer in model.named_modules():
            if not isinstance(layer, ShardableLinear4bit):
                continue
            if layer.is_sharded or parameter_dict(layer)["weight"].is_meta:
                if getattr(model, "peft_config", None):
                    return None, {}  # only the adapter is saved
                raise CheckpointError(
                    "save_pretrained needs the whole 4-bit model, and this one is sharded or "
                    "deferred. Save its adapter with shardinit.save, or materialize it unsharded."
                )
            for part in PARTS:
                state.pop(join(name, part), None)
            state.update({join(name, key): value for key, value in layer.published().items()})
        return state, {}


def _check_can_be_quantised(model: nn.Module, names: list[str]) -> None:
    slots = parameter_slots(model)
    weights = {name: model.get_parameter(join(name, "weight")) for name in names}
    traits = {name: view_of(weight).traits for name, weight in weights.items()}
    problems = {
        "tied to another": [name for name, weight in weights.items() if len(slots[weight]) > 1],
        "not in the checkpoint": [n for n, t in traits.items() if t.is_random or t.has_unwritten],
    }
    for problem, found in problems.items():
        if found:
            refuse(
                f"bitsandbytes cannot quantise {listed(found)}, whose weight is {problem}. Name "
                "such layers, and the output layer, in BitsAndBytesConfig's llm_int8_skip_modules."
            )
