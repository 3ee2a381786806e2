"""The parts of the weights that bitsandbytes has saved in 4 bits. They keep their bits."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.errors import CheckpointError
from shardinit.integrations.bitsandbytes.layers import NESTED_BLOCK_SIZE
from shardinit.recipe import Recipe, lazy_replay, saved_in
from shardinit.recording import current_recording, tensor_of, view_of
from shardinit.sources import LazyTensor, Read, Reader, computed

_SETTINGS = ".quant_state.bitsandbytes__"  # in the key of a tensor whose bytes are JSON
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_CHUNK_NUMEL = 2**22
_ADVICE = "Quantise the plain model instead, with from_pretrained(quantization_config=...)."


@dataclass(frozen=True)
class SavedWeight:
    parts: Mapping[str, Tensor]
    shape: tuple[int, ...]
    quant_type: str
    block_size: int
    dtype: torch.dtype


def take_saved_weights_(state: dict[str, Tensor]) -> dict[str, SavedWeight]:
    """Remove the tensors of each 4-bit weight from `state`, and return the weights by key."""
    weights = {}
    for key in [key for key in state if _SETTINGS in key]:
        name = key.partition(_SETTINGS)[0]
        text = bytes(current_recording().compute(state.pop(key), "from_pretrained").tolist())
        try:
            weights[name] = _take_(state, name, json.loads(text))
        except (KeyError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise CheckpointError(
                f"{name} is no 4-bit weight as bitsandbytes saves them: {problem}. {_ADVICE}"
            ) from error
    return weights


def _take_(state: dict[str, Tensor], name: str, settings: Mapping[str, object]) -> SavedWeight:
    def take(suffix: str, count: int, dtype: torch.dtype) -> Tensor:
        tensor = state.pop(key := name + suffix)
        is_codes = not suffix  # of any dtype, and padded to a whole element of it
        wanted = -(-count // tensor.itemsize) if is_codes else count
        if tensor.numel() != wanted or not (is_codes or tensor.dtype == dtype):
            raise ValueError(f"{key} has {tensor.numel()} of {tensor.dtype}, not {wanted}")
        return _as_integers(key, tensor, count, dtype.itemsize)

    match settings:
        case {
            "shape": [int(rows), int(columns)],
            "blocksize": int(block_size),
            "quant_type": "nf4" | "fp4" as quant_type,
            "dtype": str(dtype),
        } if block_size > 0 and dtype in _DTYPES:
            blocks = math.ceil(rows * columns / block_size)
        case _:
            raise ValueError(f"its settings are {settings}")
    is_nested = "nested_offset" in settings
    parts = {
        "weight": take("", math.ceil(rows * columns / 2), torch.uint8).unsqueeze(1),
        "absmax": take(".absmax", blocks, torch.uint8 if is_nested else torch.float32),
        "quant_map": take(".quant_map", 16, torch.float32),
    }
    if is_nested:
        if settings["nested_blocksize"] != NESTED_BLOCK_SIZE:
            raise ValueError(f"its nested blocks have {settings['nested_blocksize']} scales")
        count = math.ceil(blocks / NESTED_BLOCK_SIZE)
        parts["nested_absmax"] = take(".nested_absmax", count, torch.float32)
        parts["nested_quant_map"] = take(".nested_quant_map", 256, torch.float32)
        offset = torch.tensor([settings["nested_offset"]], dtype=torch.float32)
        parts["offset"] = torch.tensor(offset.view(torch.int32).tolist(), dtype=torch.int32)
    return SavedWeight(parts, (rows, columns), quant_type, block_size, _DTYPES[dtype])


def _as_integers(key: str, tensor: Tensor, count: int, itemsize: int) -> Tensor:
    """Return the first `count` integers of `itemsize` bytes in the memory of `tensor`."""
    flat, dtype = tensor.reshape(-1), torch.uint8 if itemsize == 1 else torch.int32
    if flat.dtype == dtype:
        return flat
    view = view_of(flat)
    serve = functools.partial(_serve_bits, lazy_replay(key, Recipe(view)), dtype)
    return tensor_of(computed(key, (count,), dtype, serve, made_from=tuple(saved_in(view))))


def _serve_bits(source: LazyTensor, dtype: torch.dtype, read: Read, reader: Reader) -> None:
    ratio = source.dtype.itemsize // dtype.itemsize
    for number, out in enumerate(read.out.split(_CHUNK_NUMEL)):
        first, skipped = divmod(read.offsets[0] + number * _CHUNK_NUMEL, ratio)
        count = math.ceil((skipped + len(out)) / ratio)
        values = torch.empty(count, dtype=source.dtype, device="cpu")
        reader.read_many([Read(source, values, (first,))])
        copy_(out, values.view(dtype)[skipped : skipped + len(out)])
