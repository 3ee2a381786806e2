"""What pickling, `torch.save`, `jit.trace` and the orthogonal parametrization do when recorded."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from shardinit._torch import (
    has_own_data,
    leaves,
    no_modes,
    traced_constants,
    wrapping_value_readers,
)
from shardinit.recording.histories import StorageHistories

Original = Callable[..., Any]


def giving_values(histories: StorageHistories) -> AbstractContextManager[None]:
    return wrapping_value_readers(
        pickle=functools.partial(_pickle, histories),
        save=functools.partial(_save, histories),
        is_orthogonal=functools.partial(_is_orthogonal, histories),
        trace=functools.partial(_trace, histories),
    )


def _pickle(histories: StorageHistories, original: Original, tensor: Tensor, protocol: int) -> Any:
    with no_modes():
        if has_own_data(tensor) and tensor.is_meta:
            tensor = histories.compute(tensor, "Pickling").requires_grad_(tensor.requires_grad)
        return original(tensor, protocol)


def _save(
    histories: StorageHistories, original: Original, obj: Any, *args: Any, **kwargs: Any
) -> Any:
    """Refuse before the file is opened: a later run would take what is left of it for a cache."""
    with no_modes():
        held = [[*module.parameters(), *module.buffers()] for module in leaves(obj, nn.Module)]
        for tensor in leaves([obj, held], Tensor):
            if has_own_data(tensor) and not histories.is_known(tensor):
                histories.compute(tensor, "torch.save")
    return original(obj, *args, **kwargs)


def _is_orthogonal(
    histories: StorageHistories, original: Original, matrix: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Answer False for a random matrix. Making it orthogonal again changes only its rounding."""
    return histories.is_known(matrix) and original(matrix, *args, **kwargs)


def _trace(histories: StorageHistories, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Leave out the check of a trace against its source, which compares random values."""
    call = inspect.signature(original).bind(*args, **kwargs)
    call.arguments["check_trace"] = False
    traced = original(*call.args, **call.kwargs)
    with no_modes():
        if any(tensor.is_meta for tensor in traced_constants(traced)):
            histories.refuse(
                "the trace holds a tensor as a constant, where materialize cannot reach it. Make "
                "that tensor a buffer, or trace after materialize."
            )
    return traced
