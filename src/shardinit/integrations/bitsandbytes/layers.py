"""A `Linear4bit` whose codes and scales are ordinary frozen parameters, which FSDP2 shards.

bitsandbytes hangs the scales on a subclass of `Parameter`. FSDP2 would leave those whole on every
rank. It would also cast codes that are stored as floats, as would `Module.to` and peft. So all
parts are integers here, floats as their bits, and `layer.weight` joins them as bitsandbytes' own.
"""

from collections.abc import Mapping
from typing import Any

import torch
from bitsandbytes.functional import QuantState
from bitsandbytes.nn import Linear4bit, Params4bit
from torch import Tensor, nn

from shardinit._torch import parameter_dict
from shardinit.layout import is_distributed

BLOCK_SIZE = 64  # transformers has no option for it
NESTED_BLOCK_SIZE = 256
_PARAMETERS = ("weight", "absmax", "nested_absmax")
PARTS = (*_PARAMETERS, "offset", "nf4_map", "fp4_map", "nested_quant_map")


class ShardableLinear4bit(Linear4bit):  # type: ignore[misc]
    """A 4-bit layer that computes with bitsandbytes' own forward.

    Attributes:
        weight: Registered as the codes, two to a byte. Unless they are sharded, reading it gives
            a `Params4bit` on the same memory, and a quantised one may be assigned to it.
        absmax: The scales: bytes under double quantisation, and else the bits of float32.
        nested_absmax: The bits of the nested scales, or None.
        nf4_map, fp4_map: The bits of the values that the codes stand for. One is None. The other is
            in the state dict, so that codes of one type do not load into a layer of the other.
    """

    @classmethod
    def of(
        cls,
        empty: Linear4bit,
        parts: Mapping[str, Tensor],
        *,
        quant_type: str,
        block_size: int,
        dtype: torch.dtype,
    ) -> "ShardableLinear4bit":
        """Turn `empty` into this class, and give it `parts`. `dtype` is the plain weight's."""
        empty.__class__ = cls
        empty.set_parts_(parts, quant_type, block_size, dtype)
        layer: ShardableLinear4bit = empty
        return layer

    def set_parts_(
        self, parts: Mapping[str, Tensor], quant_type: str, block_size: int, dtype: torch.dtype
    ) -> None:
        self.quant_type, self.block_size, self.plain_dtype = quant_type, block_size, dtype
        self._has_all_parts = False  # torch reads `weight` while it registers them
        parts = {**parts, f"{quant_type}_map": parts["quant_map"]}
        for name in PARTS:
            part = parts.get(name)
            if name in _PARAMETERS:
                frozen = None if part is None else nn.Parameter(part, requires_grad=False)
                super().register_parameter(name, frozen)
            else:
                self.register_buffer(name, part, persistent=name != "nested_quant_map")
        self._has_all_parts = True

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if name != "weight" or not vars(self).get("_has_all_parts") or self.is_sharded:
            return value
        return self._joined(value)

    @property
    def is_sharded(self) -> bool:
        parameters = map(parameter_dict(self).get, _PARAMETERS)
        return any(each is not None and is_distributed(each) for each in parameters)

    def _joined(self, codes: Tensor) -> Params4bit:
        def floats(bits: Tensor) -> Tensor:
            return bits.detach().view(torch.float32)

        state = {"absmax": self.absmax.detach()}
        if is_nested := self.nested_absmax is not None:
            state["offset"] = floats(self.offset)[0]
            state["state2"] = QuantState(
                floats(self.nested_absmax),
                code=floats(self.nested_quant_map),
                blocksize=NESTED_BLOCK_SIZE,
                dtype=torch.float32,
            )
        else:
            state["absmax"] = floats(self.absmax)
        quant_state = QuantState(
            **state,
            shape=torch.Size([self.out_features, self.in_features]),
            code=floats(getattr(self, f"{self.quant_type}_map")),
            blocksize=self.block_size,
            quant_type=self.quant_type,
            dtype=self.plain_dtype,
        )
        return Params4bit(
            codes.detach(),
            quant_state=quant_state,
            blocksize=self.block_size,
            compress_statistics=is_nested,
            quant_type=self.quant_type,
            bnb_quantized=True,
        )

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Take apart a weight that bitsandbytes has quantised, as when peft merges an adapter."""
        if name != "weight" or param is None or _is_codes(param):
            super().register_parameter(name, param)
            return
        if (state := getattr(param, "quant_state", None)) is None:
            raise TypeError(
                "A 4-bit layer takes only a quantised weight. Assign "
                "bitsandbytes.nn.Params4bit(weight).to(device), or leave this layer plain with "
                "llm_int8_skip_modules."
            )
        if param.untyped_storage() is not parameter_dict(self)["weight"].untyped_storage():
            self.set_parts_(_parts_of(param.data, state), *_settings_of(state))

    def forward(self, x: Tensor) -> Tensor:
        # That forward may cast the bias in place, and on some CPUs rearranges the codes in place.
        # FSDP2 would notice neither, so it runs on a layer that lasts for one call.
        layer, bias = object.__new__(Linear4bit), self.bias
        if bias is not None:
            bias = bias.to(self.compute_dtype or x.dtype)
        vars(layer).update(vars(self), weight=self.weight, bias=bias)
        output: Tensor = Linear4bit.forward(layer, x)
        return output

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """List the parts as they are registered, which is alike whether or not they are sharded."""
        super(Linear4bit, self)._save_to_state_dict(destination, prefix, keep_vars)

    def published(self) -> dict[str, Tensor]:
        """Return the weight's tensors as bitsandbytes saves them, with the codes in its dtype."""
        weight = self.weight
        codes = weight.data.view(-1)
        codes = nn.functional.pad(codes, (0, -len(codes) % self.quant_storage.itemsize))
        state = weight.quant_state.as_dict(packed=True)
        return {"weight": codes.view(self.quant_storage).unsqueeze(1)} | {
            f"weight.{name}": tensor.clone() for name, tensor in state.items()
        }


def _is_codes(tensor: Tensor) -> bool:
    return tensor.dtype == torch.uint8 and not isinstance(tensor, Params4bit)


def _settings_of(state: QuantState) -> tuple[str, int, torch.dtype]:
    return state.quant_type, state.blocksize, state.dtype


def _parts_of(codes: Tensor, state: QuantState) -> dict[str, Tensor]:
    parts = {"absmax": state.absmax, "quant_map": state.code}
    if state.nested:
        parts["offset"] = state.offset.reshape(1)
        parts |= {"nested_absmax": state.state2.absmax, "nested_quant_map": state.state2.code}
    parts = {name: t.view(torch.int32) if t.itemsize == 4 else t for name, t in parts.items()}
    count = -(-state.shape.numel() // 2)
    return {"weight": codes.view(-1).view(torch.uint8)[:count].unsqueeze(1), **parts}
