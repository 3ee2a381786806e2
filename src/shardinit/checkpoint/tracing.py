"""Learn how a function rearranges tensors by running it on meta tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardinit._torch import TorchDispatchMode
from shardinit.checkpoint.lazy import Concatenated, Lazy, Narrowed, Permuted, reshaped
from shardinit.errors import CheckpointError


class Tracer(TorchDispatchMode):
    """While active, follows its meta tensors through every op that only moves elements."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._known: dict[int, tuple[Tensor, Lazy]] = {}  # holding the tensor keeps its id taken

    def meta_tensor(self, lazy: Lazy, dtype: torch.dtype) -> Tensor:
        """A meta tensor that stands for `lazy`."""
        tensor = torch.empty(lazy.shape, dtype=dtype, device="meta")
        self._known[id(tensor)] = tensor, lazy
        return tensor

    def lazy(self, tensor: Tensor) -> Lazy:
        """What `tensor`, which was made from those, stands for."""
        if id(tensor) not in self._known:
            raise CheckpointError("it adds values that are in no saved tensor")
        return self._known[id(tensor)][1]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs = [x for arg in (*args, *kwargs.values()) for x in _listed(arg)]
        traced = [x for x in inputs if id(x) in self._known]
        if not traced:
            return func(*args, **kwargs)
        rule = _RULES.get(func.overloadpacket.__name__)
        if rule is None:
            raise CheckpointError(f"it computes new values with {func}")
        result = func(*args, **kwargs)
        outputs = _listed(result)
        if any(output.dtype != traced[0].dtype for output in outputs):
            raise CheckpointError(f"it changes the dtype with {func}")
        bases = [self.lazy(tensor) for tensor in _listed(args[0])]
        shapes = [tuple(output.shape) for output in outputs]
        for output, lazy in zip(outputs, rule(bases, shapes, *args[1:], **kwargs), strict=True):
            self._known[id(output)] = output, lazy
        return result


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


# A rule takes an op's inputs, the shapes of its results and its other arguments.
_Shapes = Sequence[tuple[int, ...]]


def _reshape(bases: list[Lazy], shapes: _Shapes, *_: Any, **__: Any) -> list[Lazy]:
    return [reshaped(bases[0], shapes[0])]


def _permute(bases: list[Lazy], shapes: _Shapes, dims: Sequence[int]) -> list[Lazy]:
    return [Permuted(bases[0], tuple(dim % len(dims) for dim in dims))]


def _transpose(bases: list[Lazy], shapes: _Shapes, dim0: int = 0, dim1: int = -1) -> list[Lazy]:
    dims = list(range(len(shapes[0])))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _permute(bases, shapes, dims)


def _slice(
    bases: list[Lazy],
    shapes: _Shapes,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> list[Lazy]:
    dim %= len(shapes[0])
    size, length = bases[0].shape[dim], shapes[0][dim]
    first = slice(start, end).indices(size)[0]
    if step == 1 or length <= 1:
        return [Narrowed(bases[0], dim, first, length)]
    # Each element but the last begins a row of `step` elements.
    before, after = shapes[0][:dim], shapes[0][dim + 1 :]
    span = (length - 1) * step
    rows = reshaped(Narrowed(bases[0], dim, first, span), (*before, length - 1, step, *after))
    column = reshaped(Narrowed(rows, dim + 1, 0, 1), (*before, length - 1, *after))
    return [Concatenated((column, Narrowed(bases[0], dim, first + span, 1)), dim)]


def _select(bases: list[Lazy], shapes: _Shapes, dim: int, index: int) -> list[Lazy]:
    sizes = bases[0].shape
    return [reshaped(Narrowed(bases[0], dim % len(sizes), index % sizes[dim], 1), shapes[0])]


def _unbind(bases: list[Lazy], shapes: _Shapes, dim: int = 0) -> list[Lazy]:
    return [_select(bases, [shape], dim, index)[0] for index, shape in enumerate(shapes)]


def _split(bases: list[Lazy], shapes: _Shapes, _: Any, dim: int = 0) -> list[Lazy]:
    dim, start = dim % len(bases[0].shape), 0
    parts: list[Lazy] = []
    for shape in shapes:
        parts.append(Narrowed(bases[0], dim, start, shape[dim]))
        start += shape[dim]
    return parts


def _cat(bases: list[Lazy], shapes: _Shapes, dim: int = 0) -> list[Lazy]:
    return [Concatenated(tuple(bases), dim % len(shapes[0]))]


def _stack(bases: list[Lazy], shapes: _Shapes, dim: int = 0) -> list[Lazy]:
    shape = list(shapes[0])
    shape[dim] = 1
    return _cat([reshaped(base, shape) for base in bases], shapes, dim)


_KEEP_THE_ORDER = "view _unsafe_view _reshape_alias squeeze unsqueeze clone alias detach _to_copy"
_RULES: dict[str, Callable[..., list[Lazy]]] = {
    **dict.fromkeys(_KEEP_THE_ORDER.split(), _reshape),
    "permute": _permute,
    "transpose": _transpose,
    "t": _transpose,
    "slice": _slice,
    "select": _select,
    "unbind": _unbind,
    "split": _split,
    "split_with_sizes": _split,
    "cat": _cat,
    "stack": _stack,
}
