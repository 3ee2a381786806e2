"""Let ordinary initialisation code write to sharded tensors that already have memory.

On the CPU, torch draws equal shards on every rank. It also loses a write to a slice of a sharded
dim, since the slice is a copy. Here draws go to `shardinit.init`, and a lost write raises.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from shardinit import init
from shardinit._torch import interrupt_safe_context
from shardinit.errors import Error
from shardinit.recording import is_recording


@interrupt_safe_context
def global_writes() -> Iterator[None]:
    """Inside, in-place writes give the same global values for every layout, or raise."""
    if is_recording():  # the recorder works on global shapes
        yield
        return
    mode = _GlobalWrites()
    with mode:
        yield
    if any(not _same_values(copy.to_local(), before) for copy, before in mode.copies):
        raise _refusal("a slice write")


def _uniform_(tensor: Tensor, /, *bounds: float, generator: Any = None, **named: float) -> Tensor:
    a, b = (*bounds, *(named.get("from", 0.0), named.get("to", 1.0))[len(bounds) :])
    return init.uniform_(tensor, a, b, generator=generator)


# The other initialisers of torch are hidden from a mode, but draw through the two methods.
_DRAWS: dict[object, Callable[..., Tensor]] = {
    Tensor.normal_: init.normal_,
    Tensor.uniform_: _uniform_,
    nn.init.normal_: init.normal_,
    nn.init.uniform_: init.uniform_,
    nn.init.kaiming_uniform_: init.kaiming_uniform_,
}
_OTHER_DRAWS = frozenset(
    {"bernoulli_", "cauchy_", "exponential_", "geometric_", "log_normal_", "random_"}
    | {"bernoulli", "normal", "poisson", "rand_like", "randint_like", "randn_like"}
)
_VIEWS = frozenset(
    {"__getitem__", "chunk", "diagonal", "narrow", "select", "split", "split_with_sizes", "unbind"}
    | {"flatten", "reshape", "tensor_split", "unflatten", "view"}
)
_READS = frozenset({"__bool__", "__float__", "__int__", "item"})


class _GlobalWrites(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.copies: list[tuple[DTensor, Tensor]] = []  # meant as views, with their first values

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _DRAWS:
            return _DRAWS[func](*args, **kwargs)
        tensor = kwargs.get("out", args[0] if args else None)
        if not isinstance(tensor, DTensor):
            return func(*args, **kwargs)
        if name in _READS:  # as in the rejection loop of `trunc_normal_`: all ranks must agree
            return func(tensor.full_tensor())
        if func is torch.eye:
            return init.eye_(tensor)
        if name in _OTHER_DRAWS:
            raise _refusal(name)
        if name == "__setitem__" and _is_copy(tensor[args[1]], tensor):
            raise _refusal("a slice write")
        result = func(*args, **kwargs)
        if name in _VIEWS:
            for view in result if isinstance(result, tuple | list) else [result]:
                if _is_copy(view, tensor):
                    self.copies.append((view, view.to_local().clone()))
        return result


def _is_copy(view: Any, tensor: DTensor) -> bool:
    """Whether torch had to gather a sharded dim to make `view`."""

    def splits(tensor: DTensor) -> int:
        return sum(not placement.is_replicate() for placement in tensor.placements)

    return isinstance(view, DTensor) and splits(view) < splits(tensor)


def _same_values(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def _refusal(what: str) -> Error:
    return Error(
        f"_init_weights uses {what} on a sharded tensor, which torch gets wrong. Build the model "
        "on the meta device, and let shardinit.materialize call init_weights."
    )
