"""Decode float8 and FP4 weights that have a scale for each block, each row or the whole tensor.

The ops are elementwise ops and views, so when they are recorded a rank reads only its own window.
Only codes saved as `float4_e2m1fn_x2` are read whole, since they must be viewed as another dtype.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.messages import listed

FLOAT8_METHODS = ("fp8", "mxfp8")  # as `quant_method` of a quantisation config

# The key of a weight's scales. Whatever their name, the weight is multiplied by them.
_SCALES = ("{key}_scale_inv", "{key}_scale", "{module}qscale_weight", "{module}scale_weight")
_CONFIGURED_SCALES = ("{module}scale",)  # too common a name to go by without a config
# These quantise a layer's input, which a decoded layer does not do.
_INPUT_SCALES = (
    "{key}_activation_scale",
    "{module}activation_scale",
    "{module}input_scale",
    "{module}qscale_act",
    "{module}scale_input",
)
_CHANGES_MEANING = re.compile("scale|zero_point|offset")
_DEQUANTISE = "Dequantise the checkpoint with the tool that wrote it."


def dequantised(
    saved: Mapping[str, Tensor], names: Collection[str], config: Mapping[str, Any] | None
) -> Mapping[str, Tensor]:
    """Return `saved` with each quantised weight and its scales made into one float32 tensor.

    `names` are the model's tensors, and `config` is the checkpoint's float8 config, if it has one.
    """
    if config is None and not any(map(_is_float8, saved.values())):
        return saved
    own = {_last_part(name) for name in names}
    if any(name.endswith("_scale_inv") for name in own):  # the model is float8 itself
        return saved
    foreign = {key for key in saved if _last_part(key) not in own}
    patterns = _SCALES if config is None else _SCALES + _CONFIGURED_SCALES
    stated = tuple((config or {}).get("weight_block_size") or (None, None))
    result, modules = dict(saved), set()
    for key, weight in saved.items():
        scales = next((name for name in _beside(key, patterns) if name in foreign), None)
        if scales is None or scales == key or key not in result:
            continue
        is_fp4 = config is not None and _is_packed_fp4(weight, saved[scales])
        if is_fp4 or _is_float8(weight):
            values = _unpacked_fp4(weight) if is_fp4 else weight.float()
            result[key] = _scaled(key, values, saved[scales], stated)
            modules.add(_module(key))
            for name in foreign.intersection([scales, *_beside(key, _INPUT_SCALES)]):
                result.pop(name, None)
        elif config is not None and (weight.itemsize == 1 or scales.endswith("_scale_inv")):
            raise CheckpointError(f"{key} has scales, but is {weight.dtype}. {_DEQUANTISE}")
    if unknown := [
        key
        for key in result
        if key in foreign and _module(key) in modules and _CHANGES_MEANING.search(_last_part(key))
    ]:
        raise CheckpointError(
            f"The float8 weights also depend on {listed(unknown)}, in an unknown way. {_DEQUANTISE}"
        )
    if config is not None and (raw := [key for key in result if _is_float8(result[key])]):
        raise CheckpointError(
            f"The config says that the weights are float8 with scales, but there are none for "
            f"{listed(raw)}. {_DEQUANTISE} If they need none, remove quantization_config from it."
        )
    return result


def _is_float8(tensor: Tensor) -> bool:
    return "float8" in str(tensor.dtype)


def _is_packed_fp4(weight: Tensor, scales: Tensor) -> bool:
    """Return whether a float8 checkpoint's `weight` is FP4, as its experts may be, in blocks."""
    return weight.dtype in (torch.int8, torch.float4_e2m1fn_x2) and 2 <= weight.ndim == scales.ndim


def _unpacked_fp4(packed: Tensor) -> Tensor:
    """Return the float32 values of E2M1 codes. Each byte holds two, the first in its low half."""
    pairs = packed if packed.dtype == torch.int8 else packed.view(torch.int8)
    codes = torch.stack([pairs & 15, (pairs >> 4) & 15], dim=-1).flatten(-2)
    step = (codes & 7).float()
    # The eight steps stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    magnitude = torch.maximum(step / 2, torch.maximum(step - 2, 2 * step - 8))
    return torch.where(codes > 7, -magnitude, magnitude)


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]


def _module(key: str) -> str:
    return key.removesuffix(_last_part(key))


def _beside(key: str, patterns: Collection[str]) -> list[str]:
    """Return the keys that `patterns` give for `key`. One with only {module} is for `weight`."""
    fitting = [each for each in patterns if "{key}" in each or _last_part(key) == "weight"]
    return [each.format(key=key, module=_module(key)) for each in fitting]


def _scaled(key: str, weight: Tensor, scales: Tensor, stated: tuple[int | None, ...]) -> Tensor:
    """Return the float32 `weight` times its scales. `stated` is the config's block size."""
    # Scales in bytes are the exponents of MXFP8.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if scales.numel() == 1:
        return weight * scales.view(())
    # Some models keep their stacked experts transposed, so in a square one rows may be columns.
    is_unclear = (weight.ndim, scales.ndim) == (3, 2) and weight.shape[1] == weight.shape[2]
    if scales.shape == weight.shape[: scales.ndim] and not is_unclear:  # for each row or expert
        return weight * scales.view(*scales.shape, *[1] * (weight.ndim - scales.ndim))
    leading = zip(scales.shape[:-2], weight.shape[:-2], strict=False)
    if not (2 <= weight.ndim == scales.ndim and all(count in (1, size) for count, size in leading)):
        raise CheckpointError(
            f"{key} is {list(weight.shape)}, and its scales are {list(scales.shape)}, which is no "
            f"grid of blocks. {_DEQUANTISE}"
        )
    for dim in (-2, -1):
        if scales.shape[dim] not in (1, weight.shape[dim]):
            block = _block(key, weight.shape[dim], scales.shape[dim], stated[dim])
            scales = scales.repeat_interleave(block, dim).narrow(dim, 0, weight.shape[dim])
    return weight * scales


def _block(key: str, size: int, count: int, stated: int | None) -> int:
    """Return the length of the blocks that cut `size` into `count`. The last one may be short."""

    def fits(block: int) -> bool:
        return -(-size // block) == count

    if stated and fits(stated):
        return stated
    shortest = -(-size // count)
    guesses = {1 << (shortest - 1).bit_length(), *([shortest] if size % count == 0 else [])}
    found = [block for block in guesses if fits(block)]
    if stated:  # a checkpoint may mix formats, but only whole blocks of a usual size show that
        found = [block for block in found if block * count == size and block.bit_count() == 1]
    if len(found) != 1:
        problem = f"which is not blocks of {stated}" if stated else "which does not tell their size"
        raise CheckpointError(
            f"{key} has {count} scales for the blocks along a dim of {size}, {problem}. Build the "
            "model from a config whose quantization_config has the checkpoint's weight_block_size. "
            "Or dequantise the checkpoint with the tool that wrote it."
        )
    return found[0]
