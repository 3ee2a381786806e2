"""`resize_token_embeddings` draws new rows with the mean and the covariance of the old ones.

It branches on the covariance, so the recording has to compute that. Both are sums over the rows,
and are taken here a block of rows at a time, and once: a table may be larger than a rank's shard.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardinit.dtypes import copy_
from shardinit.recipe import Recipe, lazy_replay, saved_in
from shardinit.recording import tensor_of, view_of
from shardinit.sources import LazyTensor, Read, Reader, computed

_BLOCK_NUMEL = 2**20


def summing_in_blocks(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    with _SumsOverRows():
        return original(*args, **options)


class _SumsOverRows(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_mean = func is torch.mean and kwargs in ({"axis": 0}, {"dim": 0})
        if is_mean and _is_large_and_saved(args[0]):
            return _summed(args[0], is_product=False) / len(args[0])
        is_product = func in (Tensor.matmul, Tensor.__matmul__)
        if is_product and _is_large_and_saved(args[1]) and _is_transpose(*args):
            return _summed(args[1], is_product=True)
        if func is torch.matmul and _is_saved_matrix_on_vectors(*args):
            # The sampler's spelling would be replayed with a copy of the matrix for each new row.
            return (args[1].squeeze(-1) @ args[0].T).unsqueeze(-1)
        return func(*args, **kwargs or {})


def _is_large_and_saved(table: Tensor) -> bool:
    """Drawn values go through the ops whole, since blocks would change their bits."""
    if table.ndim != 2 or table.numel() <= _BLOCK_NUMEL:
        return False
    traits = view_of(table).traits
    return traits.is_saved and not (traits.is_random or traits.has_unwritten)


def _is_saved_matrix_on_vectors(matrix: Tensor, vectors: Tensor) -> bool:
    has_shapes = matrix.ndim == 2 and vectors.ndim == 3 and vectors.shape[-1] == 1
    return has_shapes and view_of(matrix).traits.is_saved


def _is_transpose(left: Tensor, right: Tensor) -> bool:
    first, second = view_of(left.t()), view_of(right)
    return first.state is second.state and first.region == second.region


def _summed(table: Tensor, *, is_product: bool) -> Tensor:
    """`table.T @ table`, or else `table.sum(0)`."""
    view = view_of(table)
    sources = tuple(saved_in(view))
    total = _Sum(lazy_replay(sources[0].key, Recipe(view)), is_product)
    return tensor_of(
        computed(sources[0].key, total.shape, table.dtype, total.read_, made_from=sources)
    )


@dataclass(frozen=True)
class _Sum:
    table: LazyTensor
    is_product: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape[1:] * (2 if self.is_product else 1)

    @functools.cached_property
    def values(self) -> Tensor:
        rows, width = self.table.shape
        step = max(1, _BLOCK_NUMEL // width)
        buffer = torch.empty(step, width, dtype=self.table.dtype, device="cpu")
        total = buffer.new_zeros(self.shape)
        with Reader() as reader:
            for start in range(0, rows, step):
                reader.read_many([Read(self.table, block := buffer[: rows - start], (start, 0))])
                if self.is_product:
                    total.addmm_(block.T, block)
                else:
                    total += block.sum(0)
        return total

    def read_(self, read: Read, reader: Reader) -> None:
        copy_(read.out, self.values[read.window.slices])
