"""transformers' entries in the lists that `shardinit.integrations` fills."""

from collections.abc import Collection
from dataclasses import replace

from torch import nn

from shardinit.formats import dequantised
from shardinit.integrations.transformers.conversion import convert
from shardinit.integrations.transformers.quantisation import is_float8, stated_quantisation
from shardinit.materializing import Conversion


def plain_module_path(path: str) -> str:
    """Undo the escapes in the name of a Python module that came from the hub."""
    return path.replace("_hyphen_", "-").replace("_dot_", ".")


def is_cache(value: object) -> bool:
    """Whether `value` is a key-value cache. Some models have their own, which is no `Cache`."""
    return hasattr(type(value), "get_seq_length")


def ties_in_init(module: nn.Module) -> bool:
    """Whether the module's `init_weights` ends by tying its weights."""
    return hasattr(module, "tie_weights")


def from_saved(model: nn.Module, saved: Conversion, wanted: Collection[str]) -> Conversion:
    stated = stated_quantisation(model)
    tensors = dequantised(saved.tensors, wanted, stated if is_float8(stated) else None)
    return convert(model, replace(saved, tensors=tensors), wanted)
