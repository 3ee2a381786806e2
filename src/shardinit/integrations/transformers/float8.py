"""Float8 weights with a scale for each block, as DeepSeek and Qwen publish them."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from shardinit.errors import CheckpointError

_SCALES = "_scale_inv"  # after a weight's key. Despite the name, the weight is multiplied by it.


def dequantised(
    model: nn.Module, saved: Mapping[str, Tensor], wanted: Collection[str]
) -> Mapping[str, Tensor]:
    """`saved` with each float8 weight and its scales made into one float32 tensor."""
    pairs = [key for key in saved if key + _SCALES in saved and _is_float8(saved[key])]
    if not pairs or any(name.endswith(_SCALES) for name in wanted):  # the model is float8 itself
        return saved
    result, stated = dict(saved), _stated_block(model)
    for key in pairs:
        result[key] = _scaled(key, saved[key], result.pop(key + _SCALES), stated)
    return result


def _is_float8(tensor: Tensor) -> bool:
    return "float8" in str(tensor.dtype)


def _stated_block(model: nn.Module) -> tuple[int | None, ...]:
    for module in model.modules():
        config = getattr(vars(module).get("config"), "quantization_config", None) or {}
        if block := (config if isinstance(config, dict) else vars(config)).get("weight_block_size"):
            return tuple(block)
    return None, None


def _scaled(key: str, weight: Tensor, scales: Tensor, stated: tuple[int | None, ...]) -> Tensor:
    # Scales in bytes are the exponents of MXFP8.
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if scales.numel() == 1:
        return weight.float() * scales.view(())
    if weight.ndim < 2 or scales.ndim != weight.ndim or scales.shape[:-2] != weight.shape[:-2]:
        raise CheckpointError(
            f"{key} is {list(weight.shape)}, and its scales are {list(scales.shape)}, which is no "
            "grid of blocks. Dequantise the checkpoint with the tool that wrote it."
        )
    for dim in (-2, -1):
        block = _block(key, weight.shape[dim], scales.shape[dim], stated[dim])
        scales = scales.repeat_interleave(block, dim).narrow(dim, 0, weight.shape[dim])
    return weight.float() * scales


def _block(key: str, size: int, count: int, stated: int | None) -> int:
    """The length of the blocks that cut `size` into `count`. The last one may be short."""

    def fits(block: int) -> bool:
        return -(-size // block) == count

    if stated and fits(stated):
        return stated
    shortest = -(-size // count)
    guesses = {1 << (shortest - 1).bit_length(), *([shortest] if size % count == 0 else [])}
    found = [size] if count == 1 else [block for block in guesses if fits(block)]
    if len(found) != 1:
        raise CheckpointError(
            f"{key} has {count} scales along a dim of {size}, which does not tell the size of a "
            "block. Build the model from the checkpoint's own config, whose quantization_config "
            "has the weight_block_size."
        )
    return found[0]
