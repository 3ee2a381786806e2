"""Replace each packed weight of a checkpoint by a plain one, and refuse what cannot be."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardinit.errors import CheckpointError
from shardinit.formats.packed.configs import DEQUANTISE, Quantisation
from shardinit.formats.packed.layouts import CONFIGURED_SCALES, FORMATS, SCALES
from shardinit.formats.packed.numbers import is_float8
from shardinit.formats.packed.stored import StoredTensors, last_part, module_of, names_beside
from shardinit.formats.packed.weights import PackedWeight
from shardinit.messages import listed
from shardinit.sources import LazyTensor

# Last parts of keys. These quantise a layer's input or output, which a decoded layer does not do.
_OF_ACTIVATIONS = re.compile(
    r"((\w+_)?(activation|input)|output)_(scale|global_scale|zero_point|scale_ub)"
    r"|qscale_act|scale_input"
)
_OF_THE_CACHE = re.compile(r"(^|\.)([qkv]_(scale|zero_point)|kv_scale|([kv])_proj\.\4_bias)$")
_CALIBRATED = re.compile("weight_(scale|global_scale|zero_point|g_idx)")
_CHANGES_MEANING = re.compile("scale|zero_point|offset|g_idx|svdquant")
# How the keys of methods that we do not decode end, for a checkpoint that has no config.
_MARKS = {
    "qweight": "gptq or awq",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "W_q": "hqq",
    "_weight_qdata": "torchao",
    "weight_packed": "compressed-tensors",
}
_ADVICE = {
    "bitsandbytes": "Open a folder with from_pretrained, which keeps it quantised. Copy a live "
    "model into one that is quantised in the same way."
}
_WORDS = (torch.int16, torch.uint16, torch.int32, torch.uint32)


@dataclass(frozen=True)
class Unpacked:
    """A checkpoint's tensors, with plain weights in the place of packed ones.

    Attributes:
        tensors: By key. The scales of activations are left out.
        packed_keys: The stored tensors that the plain weights are computed from.
        refusal: If the method is one that we do not decode, the error that names it. Nothing is
            decoded then, and the tensors are good only for a model that takes them as they are.
    """

    tensors: Mapping[str, LazyTensor]
    packed_keys: frozenset[str] = frozenset()
    refusal: str = ""


def may_be_packed(tensors: Mapping[str, Any]) -> bool:
    """Return whether any of these tensors, lazy or not, looks like codes or their scales."""
    return any(
        dtype in _WORDS or key.endswith("weight_scale") or dtype.itemsize == 1
        for key, tensor in tensors.items()
        if (dtype := getattr(tensor, "dtype", torch.bool)) != torch.bool
    )


def unpacked(
    tensors: Mapping[str, LazyTensor], names: Collection[str], stated: Quantisation | None
) -> Unpacked:
    """Return `tensors` with their packed weights decoded on demand.

    Only the stored shapes of compressed-tensors' integers may be read now.

    Args:
        tensors: The checkpoint's.
        names: Those of the model's tensors. A model that has scales of its own gets the codes.
        stated: The checkpoint's config, if it has one.

    Raises:
        CheckpointError: If the method is known, but some weight is not stored as it should be.
    """
    if stated and not stated.is_decoded:
        return Unpacked(tensors, refusal=_refusal(stated.method))
    if stated:
        stated.check()
    saved = StoredTensors(tensors, names, stated)
    weights = dict(_packed_weights(saved))
    parts = {part for weight in weights.values() for part in weight.stored}
    modules = set(map(module_of, weights))
    rest = {
        key: tensor
        for key, tensor in tensors.items()
        if tensor not in parts and not _is_for_inference(key, saved, modules)
    }
    _check_rest(rest, saved, modules)
    if twice := sorted(rest.keys() & weights.keys()):
        raise CheckpointError(
            f"The checkpoint has {listed(twice)} both packed and plain. Leave one of each pair out."
        )
    marks = (_MARKS.get(last_part(key)) for key in rest if key in saved.foreign)
    method = next(filter(None, marks), None)
    plain = {key: weight.lazy(key) for key, weight in weights.items()}
    packed_keys = frozenset(part.key for tensor in plain.values() for part in tensor.made_from)
    return Unpacked(rest | plain, packed_keys, _refusal(method) if method else "")


def _refusal(method: str) -> str:
    return (
        f"the weights are quantised with {method}, in a form that shardinit does not decode. "
        + _ADVICE.get(method, f"Load the model that they were made from. Or: {DEQUANTISE}")
    )


def _packed_weights(saved: StoredTensors) -> Iterator[tuple[str, PackedWeight]]:
    method = saved.stated.method if saved.stated else None
    formats = [each for each in FORMATS if method in each.methods]
    for stored_key, codes in saved.tensors.items():
        for suffix, _, recognise in formats:
            if not suffix or (stored_key.endswith(suffix) and stored_key in saved.foreign):
                key = stored_key.removesuffix(suffix)
                if weight := recognise(key, codes, saved):
                    yield key, weight
                    break


def _is_for_inference(key: str, saved: StoredTensors, modules: Collection[str]) -> bool:
    """Return whether `key` serves only a model that computes with quantised numbers."""
    if key not in saved.foreign:
        return False
    name, module, stated = last_part(key), module_of(key), saved.stated
    if _OF_THE_CACHE.search(key):
        return bool(stated or modules)
    is_layer = stated is not None and f"{module}weight" in saved.tensors
    if _OF_ACTIVATIONS.fullmatch(name):
        return is_layer or module in modules
    if stated and stated.has_plain_weights and is_layer and _CALIBRATED.fullmatch(name):
        dtype = saved.tensors[f"{module}weight"].dtype
        return dtype.is_floating_point and dtype.itemsize > 1
    return False


def _check_rest(
    rest: Mapping[str, LazyTensor], saved: StoredTensors, modules: Collection[str]
) -> None:
    """Raise if some of the tensors that no format took are codes, or belong to some."""
    foreign = [key for key in rest if key in saved.foreign]
    if unknown := [
        key
        for key in foreign
        if module_of(key) in modules
        if _CHANGES_MEANING.search(last_part(key))
    ]:
        raise CheckpointError(
            f"The packed weights also depend on {listed(unknown)}, in an unknown way. {DEQUANTISE}"
        )
    if saved.stated is None:  # then a model's own integers cannot be told from codes
        return
    start = f"The config says that the weights are quantised with {saved.stated.method}"
    suffixes = tuple(each.suffix for each in FORMATS if each.suffix)
    if odd := [key for key in foreign if key.endswith(suffixes)]:
        raise CheckpointError(
            f"{start}, but the scales of {listed(odd)} are missing, or do not fit. {DEQUANTISE}"
        )
    unscaled = []
    for key, tensor in rest.items():
        is_codes = tensor.dtype.itemsize == 1
        names = names_beside(key, SCALES + CONFIGURED_SCALES if is_codes else SCALES)
        scales = [name for name in names if name in rest]
        if any(
            name in saved.foreign and (is_codes or name.endswith(("_scale_inv", "weight_scale")))
            for name in scales
        ):
            raise CheckpointError(f"{start}. {key} has scales, but is {tensor.dtype}. {DEQUANTISE}")
        if is_float8(tensor) and not scales and "scale" not in last_part(key):
            unscaled.append(key)
    if unscaled:
        raise CheckpointError(
            f"{start}, and so have scales, but there are none for {listed(unscaled)}. {DEQUANTISE} "
            "If they need none, remove quantization_config from it."
        )
