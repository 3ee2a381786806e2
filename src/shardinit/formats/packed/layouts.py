"""The table of packed formats. Each entry recognises one way to store a weight, by its headers.

A weight is recognised by its tensors, not by the config's `targets` and `ignore`: those name
classes and modules, and the checkpoint shows what they meant.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from shardinit.errors import CheckpointError
from shardinit.formats.packed.configs import (
    COMPRESSED_TENSORS,
    DEQUANTISE,
    FBGEMM,
    FLOAT8_METHODS,
    MODELOPT,
    MXFP4,
)
from shardinit.formats.packed.numbers import (
    Numbers,
    fp4_pairs,
    fp4_pairs_with_one_zero,
    is_float8,
    offset_integers,
)
from shardinit.formats.packed.stored import StoredTensors
from shardinit.formats.packed.weights import PackedWeight
from shardinit.sources import LazyTensor

# The key of a weight's scales. Whatever their name, the weight is multiplied by them.
SCALES = (
    "{key}_scale_inv",
    "{key}_scale",
    "{key}_weight_scale",
    "{module}qscale_weight",
    "{module}scale_weight",
)
CONFIGURED_SCALES = ("{module}scale",)  # too common a name to go by without a config
_INTEGER_BITS = (2, 4, 8)
_MX_BLOCK, _NV_BLOCK = 32, 16
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


class Format(NamedTuple):
    """One way to store a weight.

    Attributes:
        suffix: What the key of the codes has beyond the weight's own.
        methods: The values of `quant_method` that it occurs under. None stands for no config.
        recognise: Takes the weight's key and codes. Returns None if they are not in this format.
    """

    suffix: str
    methods: tuple[str | None, ...]
    recognise: Callable[[str, LazyTensor, StoredTensors], PackedWeight | None]


def _float8(key: str, codes: LazyTensor, saved: StoredTensors) -> PackedWeight | None:
    """Float8 with a scale for the tensor, or for each expert, row or block."""
    if not is_float8(codes):
        return None
    if (scales := saved.beside(key, *SCALES, *(CONFIGURED_SCALES if saved.stated else ()))) is None:
        return None
    return PackedWeight(codes.shape, Numbers.of(codes), *saved.in_blocks(key, codes.shape, scales))


def _fbgemm_experts(key: str, codes: LazyTensor, saved: StoredTensors) -> PackedWeight | None:
    """Stacked experts with a scale for each column, even where those are stored as for rows."""
    if not is_float8(codes) or len(codes.shape) != 3:
        return None
    experts, rows, columns = codes.shape
    if (scales := saved.beside(key, "{key}_scale")) and scales.shape == (experts, columns, 1):
        by_column = Numbers.of(scales, (experts, 1, columns))
        return PackedWeight(codes.shape, Numbers.of(codes), by_column, (1, rows, 1))
    return None


def _fp4_among_float8(key: str, codes: LazyTensor, saved: StoredTensors) -> PackedWeight | None:
    """Pairs of FP4 with a scale for each block, as the experts of a float8 checkpoint may be."""
    if codes.dtype not in (torch.int8, torch.float4_e2m1fn_x2):
        return None
    scales = saved.beside(key, *SCALES, *CONFIGURED_SCALES)
    if scales is None or not 2 <= len(codes.shape) == len(scales.shape):
        return None
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    pairs = Numbers(codes, codes.shape, fp4_pairs, per_index=2)
    return PackedWeight(shape, pairs, *saved.in_blocks(key, shape, scales))


def _mxfp4_blocks(
    suffix: str, is_transposed: bool, key: str, codes: LazyTensor, saved: StoredTensors
) -> PackedWeight | None:
    """gpt-oss's stacked experts: the 16 bytes of each block of FP4 in a last dim of their own."""
    scales = saved.beside(key, "{key}" + suffix)
    if scales is None or codes.dtype != torch.uint8 or scales.dtype not in _EXPONENTS:
        return None
    if len(scales.shape) != 3 or codes.shape != (*scales.shape, _MX_BLOCK // 2):
        return None
    return PackedWeight(
        (*scales.shape[:-1], scales.shape[-1] * _MX_BLOCK),
        Numbers(codes, scales.shape, fp4_pairs, per_index=_MX_BLOCK),
        Numbers.of(scales),
        (1, 1, _MX_BLOCK),
        is_transposed=is_transposed,
    )


def _fp4_in_blocks(
    codes: LazyTensor, scales: LazyTensor, length: int, dim: int = -1
) -> PackedWeight | None:
    """Return pairs of FP4 along `dim`, if there is a scale for each `length` of them."""
    if codes.dtype not in (torch.uint8, torch.float4_e2m1fn_x2) or len(codes.shape) < 2:
        return None
    shape, block = list(codes.shape), [1] * len(codes.shape)
    shape[dim], block[dim] = 2 * shape[dim], length
    if [size / step for size, step in zip(shape, block, strict=True)] != list(scales.shape):
        return None
    pairs = Numbers(codes, codes.shape, fp4_pairs, per_index=2, dim=dim)
    return PackedWeight(tuple(shape), pairs, Numbers.of(scales), tuple(block))


def _global_scale(stored: LazyTensor | None, weight: PackedWeight) -> Numbers | None:
    """Return the scale of the scales, if there is one for the tensor or for each of its experts."""
    experts = weight.shape[0] if len(weight.shape) == 3 else 1
    if stored is None or (count := math.prod(stored.shape)) not in (1, experts):
        return None
    return Numbers.of(stored, (count, *[1] * (len(weight.shape) - 1)))


def _modelopt_nvfp4(key: str, codes: LazyTensor, saved: StoredTensors) -> PackedWeight | None:
    """FP4 with a float8 scale for each 16, and a factor. Stacked experts may be transposed."""
    for stem in ("{key}_scale", "{key}_weight_scale") if codes.dtype.itemsize == 1 else ():
        if (scales := saved.beside(key, stem)) and is_float8(scales):
            for dim in (-1, -2):
                weight = _fp4_in_blocks(codes, scales, _NV_BLOCK, dim)
                if weight and (factor := _global_scale(saved.beside(key, stem + "_2"), weight)):
                    pairs = replace(weight.codes, table=fp4_pairs_with_one_zero)
                    return replace(weight, codes=pairs, factor=factor)
    return None


def _compressed_fp4(key: str, codes: LazyTensor, saved: StoredTensors) -> PackedWeight | None:
    """compressed-tensors' MXFP4, and its NVFP4, whose scales have a divisor."""
    if (scales := saved.beside(key, "{key}_scale")) is None:
        return None
    is_mx = scales.dtype in _EXPONENTS
    if (weight := _fp4_in_blocks(codes, scales, _MX_BLOCK if is_mx else _NV_BLOCK)) is None:
        return None
    divisor = None if is_mx else _global_scale(saved.beside(key, "{key}_global_scale"), weight)
    return replace(weight, dtype=torch.bfloat16, divisor=divisor) if is_mx or divisor else None


def _compressed_bytes(key: str, codes: LazyTensor, saved: StoredTensors) -> PackedWeight | None:
    """compressed-tensors' float8 and integers, one to an element."""
    if not (is_float8(codes) or codes.dtype == torch.int8):
        return None
    return _compressed(key, codes.shape, Numbers.of(codes), saved)


def _compressed_words(key: str, codes: LazyTensor, saved: StoredTensors) -> PackedWeight | None:
    """compressed-tensors' integers, several to an int32."""
    scales, stored_shape = saved.beside(key, "{key}_scale"), saved.beside(key, "{key}_shape")
    if codes.dtype != torch.int32 or len(codes.shape) < 2 or not (scales and stored_shape):
        return None
    words, schemes = codes.shape[-1], [each for each in saved.schemes if each.integer_bits]
    widths = {each.integer_bits or 0 for each in schemes} or set(range(1, 9))
    groups = {each.block[-1] or 0 for each in schemes}
    # Whole groups tell the number of columns. That saves a read for each of a model's experts.
    columns = min(groups) * scales.shape[-1] if len(groups) == 1 and scales.shape else 0
    if len(widths) != 1 or columns * min(widths) != 32 * words:
        columns = saved.shapes.get(stored_shape, (0,))[-1]
    fitting = [bits for bits in widths if -(-columns * bits // 32) == words]
    if len(fitting) != 1 or fitting[0] not in _INTEGER_BITS:
        raise CheckpointError(
            f"{codes.key} holds {columns} integers of compressed-tensors in {words} words. "
            f"shardinit decodes 2, 4 or 8 bits, as config.json states them. {DEQUANTISE}"
        )
    table, per_word = partial(offset_integers, fitting[0]), 32 // fitting[0]
    shape = (*codes.shape[:-1], columns)
    weight = _compressed(key, shape, Numbers(codes, codes.shape, table, per_word), saved)
    return weight and replace(weight, also_from=(stored_shape,))


def _compressed(
    key: str, shape: tuple[int, ...], codes: Numbers, saved: StoredTensors
) -> PackedWeight | None:
    """Return `codes` with compressed-tensors' scales, zero points and order of columns."""
    if (stored := saved.beside(key, "{key}_scale")) is None:
        return None
    scales, block = saved.in_blocks(key, shape, stored)
    dtype = stored.dtype if stored.dtype.itemsize > 1 else torch.bfloat16
    zero_points = _zero_points(key, codes, scales, saved)
    order = saved.beside(key, "{key}_g_idx")
    fits = order is not None and order.shape == shape[-1:] and order.dtype.itemsize > 1
    groups = Numbers.of(order, (*[1] * (len(shape) - 1), shape[-1])) if order and fits else None
    return PackedWeight(shape, codes, scales, block, dtype, zero_points, groups=groups)


def _zero_points(key: str, codes: Numbers, scales: Numbers, saved: StoredTensors) -> Numbers | None:
    """Return the zero points, which are packed down the rows if the codes are packed."""
    if (stored := saved.beside(key, "{key}_zero_point")) is None:
        if saved.schemes and all(each.has_zero_points for each in saved.schemes):
            raise CheckpointError(
                f"The config says that {key} has zero points, but there are none. If the "
                'quantisation was symmetric, set "symmetric" to true in config.json.'
            )
        return None
    if stored.dtype == torch.int32 and codes.per_index > 1:
        grid = (*scales.grid[:-2], -(-scales.grid[-2] // codes.per_index), scales.grid[-1])
        return replace(codes, stored=stored, grid=grid, dim=-2) if stored.shape == grid else None
    is_number = stored.dtype != torch.uint8 and stored.shape == scales.stored.shape
    return Numbers.of(stored, scales.grid) if is_number else None


FORMATS = (
    Format("", (FBGEMM,), _fbgemm_experts),
    Format("", (None, *FLOAT8_METHODS, MXFP4, MODELOPT), _float8),
    Format("", FLOAT8_METHODS, _fp4_among_float8),
    Format("_blocks", (None, MXFP4), partial(_mxfp4_blocks, "_scales", True)),  # transformers'
    Format(".blocks", (None, MXFP4), partial(_mxfp4_blocks, ".scales", False)),  # OpenAI's own
    Format("", (None, MODELOPT), _modelopt_nvfp4),
    Format("", (COMPRESSED_TENSORS,), _compressed_bytes),
    Format("_packed", (None, COMPRESSED_TENSORS), _compressed_words),
    Format("_packed", (None, COMPRESSED_TENSORS), _compressed_fp4),
)
