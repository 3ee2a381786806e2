"""Which ops make the host wait, judged by what they do when their tensors are on a device."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import Operator

# Reads that never reach the dispatcher when the tensor is already on the CPU.
_HOST_READS: Mapping[Callable[..., Any], str] = {
    Tensor.tolist: "tolist",
    Tensor.numpy: "numpy",
    Tensor.__array__: "numpy",
    Tensor.cpu: "cpu",
    Tensor.__repr__: "repr",
    Tensor.__format__: "format",
}
# These read each tensor in a list as a number, with the dispatch modes turned off.
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)

_Rule = Callable[[Mapping[str, Any], str], bool]  # arguments by name, and the watched device type


def host_read_name(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any], device_type: str
) -> str | None:
    """Return the name to report if this call waits in a way that only a function mode sees."""
    if function in _HOST_READS:
        return _HOST_READS[function] if _is_on(args[0], device_type) else None
    if function in _FROM_LISTS:
        lists = [value for value in (*args, *kwargs.values()) if isinstance(value, list | tuple)]
        return "item" if _holds(lists, device_type) else None
    return None


def sync_name(
    op: Operator, args: tuple[Any, ...], kwargs: Mapping[str, Any], device_type: str
) -> str | None:
    """Return the name to report if this call waits for a device of `device_type`."""
    rule = _rule_for(op)
    return op.public_name if rule and rule(op.bind(args, kwargs), device_type) else None


def _is_on(value: object, device_type: str) -> bool:
    return isinstance(value, Tensor) and value.device.type == device_type


def _holds(value: object, device_type: str) -> bool:
    if isinstance(value, list | tuple):
        return any(_holds(each, device_type) for each in value)
    return _is_on(value, device_type)


@functools.cache
def _rule_for(op: Operator) -> _Rule | None:
    if op.op.namespace == "aten" and op.public_name in _RULES:
        return _RULES[op.public_name]
    return _always if op.returns_value or op.has_dynamic_shape else None


def _always(arguments: Mapping[str, Any], device_type: str) -> bool:
    return any(_is_on(value, device_type) for value in arguments.values())


def _has_mask(arguments: Mapping[str, Any], device_type: str) -> bool:
    return any(
        _is_on(index, device_type) and index.dtype in (torch.bool, torch.uint8)
        for index in arguments["indices"]
    )


def _writes_through_mask(arguments: Mapping[str, Any], device_type: str) -> bool:
    # Torch turns `tensor[mask] = number` into masked_fill_, which does not count the mask.
    is_fill = (
        sum(index is not None for index in arguments["indices"]) == 1
        and arguments["values"].numel() == 1
        and arguments["values"].is_cpu
        and not arguments.get("accumulate")
    )
    return _has_mask(arguments, device_type) and not is_fill


def _lacks_output_size(arguments: Mapping[str, Any], device_type: str) -> bool:
    return arguments.get("output_size") is None and _is_on(arguments["repeats"], device_type)


def _copies_to_host(arguments: Mapping[str, Any], device_type: str) -> bool:
    if "src" in arguments:
        source, target = arguments["src"], arguments["self"].device
    else:
        source, target = arguments["self"], arguments.get("device")
    leaves = device_type != "cpu" and target is not None and target.type == "cpu"
    return leaves and _is_on(source, device_type) and not arguments.get("non_blocking")


# These check LAPACK's status on the host, without an op that a mode could see.
_LINALG = "linalg_check_errors linalg_eigh linalg_svd linalg_eig linalg_eigvals linalg_pinv"

# Ops that torch's tags miss or judge too broadly.
_RULES: Mapping[str, _Rule] = {
    **dict.fromkeys([*_LINALG.split(), "cholesky"], _always),
    **dict.fromkeys(["index_put", "index_put_"], _writes_through_mask),
    **dict.fromkeys(["to_copy", "copy_"], _copies_to_host),
    "index": _has_mask,
    "repeat_interleave": _lacks_output_size,
}
