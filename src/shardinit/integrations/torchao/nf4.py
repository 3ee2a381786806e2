"""Let each rank make only its own part of an NF4 weight, with the bits that torchao gives.

torchao finds maxima and nearest codes with ops that also return indices, which a recording can
replay only on whole tensors. Its mean of the scales is computed by the ranks together.
"""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.integrations.loaders import Gates
from shardinit.integrations.torchao import internals
from shardinit.recipe import Recipe, lazy_replay, saved_in
from shardinit.recording import tensor_of, view_of
from shardinit.sources import LazyTensor, Read, Reader, computed, summary

_CHUNK_NUMEL = 2**18  # torchao compares each element with all 16 codes at once
_Convert = Callable[[Tensor, int], Tensor]  # takes whole blocks, and their size


def _scales(original: Callable[..., Tensor], values: Tensor, block_size: int) -> Tensor:
    if not _is_saved(values) or values.dim() != 1 or len(values) % block_size:
        return original(values, block_size)
    scales = _by_blocks(values, block_size, 1, values.dtype, _block_scales)
    vars(scales)["mean"] = functools.partial(_pooled_mean, scales.detach())  # torchao calls it next
    return scales


def _pooled_mean(scales: Tensor) -> Tensor:
    vector, mean = _lazy(scales.float(), "scales"), functools.partial(_mean, scales.dtype)
    return tensor_of(summary(f"mean of {vector.key}", (), scales.dtype, vector, mean))


def _mean(dtype: torch.dtype, scales: Tensor) -> Tensor:
    return scales.to(dtype).mean()


def _codes(
    original: Callable[..., Tensor], values: Tensor, count: int, block_size: int, table: Tensor
) -> Tensor:
    if not _is_saved(values) or block_size % 2:
        return original(values, count, block_size, table)
    codes = functools.partial(_block_codes, table.tolist())
    return _by_blocks(values, block_size, block_size // 2, torch.uint8, codes)


def _block_scales(values: Tensor, block_size: int) -> Tensor:
    scales: Tensor = internals.NF4_SCALES.get()(values, block_size)
    return scales


def _block_codes(table: list[float], values: Tensor, block_size: int) -> Tensor:
    count = len(values) // block_size
    codes: Tensor = internals.NF4_CODES.get()(values, count, block_size, values.new_tensor(table))
    return codes


def _by_blocks(
    values: Tensor, block_size: int, width: int, dtype: torch.dtype, convert: _Convert
) -> Tensor:
    """Return the vector in which `convert` has made `width` elements of each block of `values`."""
    flat = _lazy(values.flatten(), f"{dtype} by blocks of {block_size}")
    serve = functools.partial(_serve, flat, block_size, width, convert)
    shape = (values.numel() // block_size * width,)
    return tensor_of(computed(flat.key, shape, dtype, serve, made_from=flat.made_from))


def _serve(
    flat: LazyTensor, block_size: int, width: int, convert: _Convert, read: Read, reader: Reader
) -> None:
    step = max(1, _CHUNK_NUMEL // block_size) * width
    for number, out in enumerate(read.out.split(step)):
        first, skipped = divmod(read.offsets[0] + number * step, width)
        count = -(-(skipped + len(out)) // width)
        values = torch.empty(count * block_size, dtype=flat.dtype, device=out.device)
        reader.read_many([Read(flat, values, (first * block_size,))])
        copy_(out, convert(values, block_size).narrow(0, skipped, len(out)))


def _is_saved(tensor: Tensor) -> bool:
    traits = view_of(tensor).traits
    return traits.is_saved and not (traits.is_random or traits.has_unwritten)


def _lazy(tensor: Tensor, purpose: str) -> LazyTensor:
    """Return the values of `tensor`, under a key that ranks can compare."""
    recipe = Recipe(view_of(tensor))
    key = f"NF4 {purpose} of {recipe.digest().hex()}"
    return dataclasses.replace(lazy_replay(key, recipe), made_from=tuple(saved_in(recipe.view)))


GATES = Gates({internals.NF4_SCALES: _scales, internals.NF4_CODES: _codes})
