"""Reductions and low-rank products, as blocks that each need only a slice of the inputs.

Only saved values take this way. Drawn ones go through these ops whole, and must go on doing so:
blocks may sum in another order, which would change their bits.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator

from shardinit.layout import Chunk, chunks
from shardinit.recipe.lookups import lookup
from shardinit.recipe.reductions import is_one_rank_statistic, is_streamed
from shardinit.recipe.steps import (
    BlockwiseOp,
    Call,
    Constant,
    Copy,
    Elementwise,
    FullTensorOp,
    OpStep,
    View,
    Write,
    reachable,
)

_REDUCTIONS = "all amax amin any linalg_vector_norm logsumexp mean nansum norm prod std sum var"
_BLOCK_NUMEL = 2**16  # of the input of a reduction, and of the result of a product
_MAX_BLOCK_NUMEL = 2**21
_MIN_COLUMNS = 64  # a narrower block would read a file in crumbs
_MAX_RANK = 512


def step_for(call: Call, index: int) -> OpStep:
    """Return the step that gives result number `index` of `call` from the least of its inputs."""
    if call.operator.is_elementwise and len(call.results) == 1:
        return Elementwise(call)
    if index == 0 and is_one_rank_statistic(call):
        # Which of several equal values torch's index points to depends on its algorithm.
        value_alone = dataclasses.replace(call, results=call.results[:1])
        call = value_alone if is_streamed(value_alone) else call
    return lookup(call) or _blockwise(call) or FullTensorOp(call, index)


def _blockwise(call: Call) -> BlockwiseOp | None:
    """Return the step for `call`, unless it has to run on full tensors."""
    if len(call.results) != 1 or call.operator.written or call.operator.is_random:
        return None
    if str(call.operator) == "mm":
        return _product(call)
    is_reduction = str(call.operator) in _REDUCTIONS.split() and len(call.inputs) == 1
    return _reduction(call) if is_reduction and call.traits.is_saved else None


def blocks_in(step: BlockwiseOp, window: Chunk) -> Iterator[Chunk]:
    """Yield each block that overlaps `window`, in row-major order."""
    shape = step.call.results[0].shape
    cuts = zip(window.slices, step.block, strict=True)
    for offsets in itertools.product(*(range(s.start - s.start % n, s.stop, n) for s, n in cuts)):
        yield Chunk(offsets, tuple(map(min, step.block, map(operator.sub, shape, offsets))))


def input_windows(step: BlockwiseOp, block: Chunk) -> list[Chunk]:
    """Return the window of each input that `block` of the result is computed from."""
    return [
        Chunk(
            tuple(0 if dim is None else block.offsets[dim] for dim in follows),
            tuple(
                size if dim is None else block.shape[dim]
                for dim, size in zip(follows, view.region.shape, strict=True)
            ),
        )
        for view, follows in zip(step.call.inputs, step.follows, strict=True)
    ]


def _product(call: Call) -> BlockwiseOp | None:
    """Return the step for a matrix product, if it can be computed in blocks."""
    # A new adapter's product is all zeros, in whatever order it is summed.
    has_zeros = any(
        all(isinstance(write.step, Constant) and write.step.is_zero for write in _origins(view))
        for view in call.inputs
    )
    if (
        not (call.traits.is_saved or has_zeros)
        or not 0 < call.inputs[0].region.shape[1] <= _MAX_RANK
    ):
        return None
    columns = max(1, min(call.results[0].shape[1], 2048))
    return BlockwiseOp(call, (_BLOCK_NUMEL // columns, columns), ((0, None), (None, 1)))


def _origins(view: View) -> list[Write]:
    return [write for write in reachable(view) if not isinstance(write.step, Copy)]


def _reduction(call: Call) -> BlockwiseOp | None:
    region, dims = call.inputs[0].region, call.arguments.get("dim")
    if not region.shape or not region.numel or dims in (None, [], ()):
        return None
    reduced = {dim % len(region.shape) for dim in ([dims] if isinstance(dims, int) else dims)}
    kept = [dim for dim in range(len(region.shape)) if dim not in reduced]
    length = math.prod(region.shape[dim] for dim in reduced)
    is_by_rows = min(region.strides[dim] for dim in reduced) == 1
    count = max(1 if is_by_rows else _MIN_COLUMNS, _BLOCK_NUMEL // length)
    if count * length > _MAX_BLOCK_NUMEL:
        return None
    result_dims = {dim: dim if call.arguments.get("keepdim") else n for n, dim in enumerate(kept)}
    follows = tuple(map(result_dims.get, range(len(region.shape))))
    return BlockwiseOp(call, next(chunks(call.results[0].shape, count)).shape, (follows,))
