"""Tell from torch's naming convention which arguments a function writes to."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from shardinit._torch import leaves

_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_IN_PLACE = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_KEEP_VALUES = {"requires_grad_", "detach_", "share_memory_", "rename_"}


def written_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Return the tensors that the function called `name` changes in place."""
    if kwargs.get("out") is not None:
        return list(leaves(kwargs["out"], Tensor))
    name = name.partition(".")[0]  # an overload of `torch.ops`
    has_suffix = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    if has_suffix or name in _IN_PLACE or kwargs.get("inplace") is True:
        return list(leaves(args[0] if args else kwargs.get("tensor", kwargs.get("input")), Tensor))
    return []
