"""Reductions of large saved tensors to a few numbers, which hold one block at a time.

The blocks and their order follow from the input alone, so every layout gets the same bits. Each
block is summed in float32 or wider, and the blocks in float64. As in `blocks.py`, drawn values
never take this way.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardinit.dtypes import as_bits
from shardinit.layout import Chunk, StridedRegion, chunks_of_shape
from shardinit.recipe.calls import CPU, wide
from shardinit.recipe.steps import Call, View
from shardinit.recipe.trampoline import Task

BLOCK_NUMEL = 2**19  # a smaller input goes through torch's own op
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_DIGIT_BITS = 16

Dims = list[int]
ReadView = Callable[[View], Task[Tensor]]


class _Fold(NamedTuple):
    """One reduction: what a block adds, how two such parts join, and the result from the total."""

    part: Callable[..., Tensor]  # takes the dims, and a block of each input
    join: Callable[[Tensor, Tensor], Tensor] = torch.add
    finish: Callable[[Tensor], Tensor] = lambda total: total


def is_streamed(call: Call) -> bool:
    """Return whether `reduce` computes this call, which then needs no whole input."""
    if len(call.results) != 1 or call.operator.written or not call.traits.is_saved:
        return False
    first = call.inputs[0]
    if first.region.numel <= BLOCK_NUMEL or first.dtype not in (*_FLOATS, *_INTEGERS):
        return False
    is_few = math.prod(call.results[0].shape) <= BLOCK_NUMEL
    return str(call.operator) == "kthvalue" or (is_few and _fold(call) is not None)


def is_one_rank_statistic(call: Call) -> bool:
    """Return whether `call` is a `kthvalue` of a whole tensor, whose value can be streamed."""
    is_whole = str(call.operator) == "kthvalue" and math.prod(call.results[0].shape) == 1
    return is_whole and call.inputs[0].dtype in _FLOATS


def reduce(call: Call, read: ReadView, spare_bytes: int) -> Task[Tensor]:
    """Return the result of a call that `is_streamed`. `read` gives the values of a view."""
    if (fold := _fold(call)) is None:
        value: Tensor = yield _kth_value(call.inputs[0], call.arguments["k"], read, spare_bytes)
        return value
    region, dims = call.inputs[0].region, _dims(call)
    totals: dict[Chunk, Tensor] = {}
    for block in _blocks(region):
        inputs: dict[object, Tensor] = {}
        for view in call.inputs:
            if (view.state, view.region) not in inputs:
                inputs[view.state, view.region] = yield read(_cut(view, block))
        part = fold.part(dims, *(inputs[view.state, view.region] for view in call.inputs))
        place = Chunk(_replaced(block.offsets, dims, 0), _replaced(block.shape, dims, 1))
        totals[place] = fold.join(totals[place], part) if place in totals else part
    result = torch.empty(_replaced(region.shape, dims, 1), dtype=call.results[0].dtype, device=CPU)
    for place, total in totals.items():
        result[place.slices] = fold.finish(total)
    return result


def _fold(call: Call) -> _Fold | None:
    name, arguments, dtype = str(call.operator), call.arguments, call.results[0].dtype
    count = call.inputs[0].region.numel // max(1, math.prod(call.results[0].shape))
    if dtype.is_complex:
        return None
    match name:
        case "sum" | "mean":
            return _Fold(
                lambda dims, x: _sum(dims, x.to(dtype)),
                finish=lambda total: total / count if name == "mean" else total,
            )
        case "count_nonzero":
            return _Fold(lambda dims, x: _sum(dims, x != 0))
        case "dot" | "vdot":
            return _Fold(lambda dims, x, y: _sum(dims, _widened(x) * _widened(y)))
        case "amax" | "max":
            return _Fold(lambda dims, x: x.amax(dims, True), torch.maximum)
        case "amin" | "min":
            return _Fold(lambda dims, x: x.amin(dims, True), torch.minimum)
        case "any":
            return _Fold(lambda dims, x: x.bool().amax(dims, True), torch.maximum)
        case "all":
            return _Fold(lambda dims, x: x.bool().amin(dims, True), torch.minimum)
        case "linalg_vector_norm" | "norm":
            order = arguments.get("ord", arguments.get("p"))
            return _norm(2 if order is None else order, dtype)
        case "var" | "std":
            correction = arguments.get("correction")
            freedom = max(0, count - (1 if correction is None else correction))
            power = 1 if name == "var" else 0.5
            return _Fold(_moments, _joined_moments, lambda total: (total[2] / freedom) ** power)
    return None


def _norm(order: float, dtype: torch.dtype) -> _Fold:
    if order == math.inf:
        return _Fold(lambda dims, x: x.abs().amax(dims, True), torch.maximum)
    if order == -math.inf:
        return _Fold(lambda dims, x: x.abs().amin(dims, True), torch.minimum)
    if order == 0:
        return _Fold(lambda dims, x: _sum(dims, x != 0))

    def part(dims: Dims, x: Tensor) -> Tensor:
        x = x.to(wide(dtype))  # the block is scratch, so it may be overwritten
        return _sum(dims, x.square_() if order == 2 else x.abs_().pow_(order))

    return _Fold(part, finish=lambda total: total ** (1 / order))


def _sum(dims: Dims, block: Tensor) -> Tensor:
    total = _widened(block).sum(dims, keepdim=True)
    return total.double() if total.is_floating_point() else total


def _widened(block: Tensor) -> Tensor:
    return block.to(wide(block.dtype))


def _moments(dims: Dims, block: Tensor) -> Tensor:
    """Return the count, the mean and the sum of squared deviations, stacked."""
    block = block.double()
    mean = block.mean(dims, keepdim=True)
    count = torch.full_like(mean, block.numel() // mean.numel())
    return torch.stack([count, mean, _sum(dims, (block - mean).square_())])


def _joined_moments(first: Tensor, second: Tensor) -> Tensor:
    count, shift = first[0] + second[0], second[1] - first[1]
    squares = first[2] + second[2] + shift.square() * first[0] * second[0] / count
    return torch.stack([count, first[1] + shift * second[0] / count, squares])


def _kth_value(view: View, k: int, read: ReadView, spare_bytes: int) -> Task[Tensor]:
    """Select by counting, 16 bits in each pass. Holding the input only saves reads."""
    bits, size = 8 * view.dtype.itemsize, 2**_DIGIT_BITS
    may_hold = bits > _DIGIT_BITS and view.region.numel * view.dtype.itemsize <= spare_bytes
    held: dict[Chunk, Tensor] = {}
    found = 0  # the leading bits of the result, as a signed number
    for shift in range(bits - _DIGIT_BITS, -1, -_DIGIT_BITS):
        is_first = shift == bits - _DIGIT_BITS
        counts = torch.zeros(size, dtype=torch.int64, device=CPU)
        for block in _blocks(view.region):
            if (codes := held.get(block)) is None:
                values = (yield read(_cut(view, block))).reshape(-1)
                codes = as_bits(values)
                if values.amax().isnan():  # torch sorts a NaN of either sign last
                    codes.masked_fill_(values.isnan(), 2 ** (bits - 1) - 1)
                if may_hold:
                    held[block] = codes
            if not is_first:
                codes = codes[codes >> (shift + _DIGIT_BITS) == found]
            digits = (codes >> shift if shift else codes).int().bitwise_and(size - 1)
            counts += torch.bincount(digits, minlength=size)
        digits = torch.arange(size, device=CPU)  # in the order of the values that they stand for
        if is_first:
            digits = torch.cat([-1 - digits[: size // 2], digits[: size // 2]])
        elif found < 0:
            digits = digits.flip(0)
        totals = counts[digits].cumsum(0)
        place = int(torch.searchsorted(totals, k))
        k -= int(totals[place - 1]) if place else 0
        found = (found << _DIGIT_BITS) + int(digits[place])
    result = torch.empty((), dtype=view.dtype, device=CPU)
    as_bits(result).fill_(found)
    return result


def _blocks(region: StridedRegion) -> Iterator[Chunk]:
    """Cover `region` with blocks that are whole along the dims of the smallest strides."""
    largest, room = list(region.shape), BLOCK_NUMEL
    for dim in sorted(range(len(largest)), key=lambda dim: (region.strides[dim], -dim)):
        largest[dim] = min(largest[dim], room)
        room //= largest[dim]
    return chunks_of_shape(region.shape, largest)


def _cut(view: View, block: Chunk) -> View:
    return View(view.state, view.region.window(*block))


def _dims(call: Call) -> Dims:
    ndim, dims = len(call.inputs[0].region.shape), call.arguments.get("dim")
    return [dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))]


def _replaced(sizes: tuple[int, ...], dims: Dims, value: int) -> tuple[int, ...]:
    return tuple(value if dim in dims else size for dim, size in enumerate(sizes))
