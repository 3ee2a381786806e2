"""Which of a model's tensors the checks can read."""

from collections.abc import Iterable

from torch import Tensor, nn

from shardinit._torch import has_own_data
from shardinit.layout import local_tensors


def first_names(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Each tied tensor once, under the first of its names."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in tensors:
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def has_no_values(tensor: Tensor) -> bool:
    return nn.parameter.is_lazy(tensor) or any(local.is_meta for local in local_tensors(tensor))


def is_readable(tensor: Tensor) -> bool:
    """False for sparse and quantised tensors, and for subclasses that keep their data elsewhere."""
    return all(map(has_own_data, local_tensors(tensor)))
