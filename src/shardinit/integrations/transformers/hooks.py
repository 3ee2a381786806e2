"""transformers' entries in the lists that `shardinit.integrations` fills."""

from torch import nn


def plain_module_path(path: str) -> str:
    """Undo the escapes in the name of a Python module that came from the hub."""
    return path.replace("_hyphen_", "-").replace("_dot_", ".")


def is_cache(value: object) -> bool:
    """Whether `value` is a key-value cache. Some models have their own, which is no `Cache`."""
    return hasattr(type(value), "get_seq_length")


def ties_in_init(module: nn.Module) -> bool:
    """Whether the module's `init_weights` ends by tying its weights."""
    return hasattr(module, "tie_weights")
