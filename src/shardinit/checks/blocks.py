"""Cut a tensor into views, so that work on it needs bounded scratch."""

from collections.abc import Iterator, Sequence

from torch import Tensor

BLOCK_ELEMENTS = 2**17


def blocks(tensor: Tensor, steps: Sequence[int], start: int = 0) -> Iterator[tuple[Tensor, int]]:
    """Views of at most `BLOCK_ELEMENTS` that cover `tensor`, each with its first element's index.

    An element's index is `start`, plus its position times `steps`.
    """
    if tensor.numel() <= BLOCK_ELEMENTS:
        yield tensor, start
        return
    dim = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    size = tensor.shape[dim]
    length = max(1, BLOCK_ELEMENTS // (tensor.numel() // size))
    for first in range(0, size, length):
        part = tensor.narrow(dim, first, min(length, size - first))
        yield from blocks(part, steps, start + first * steps[dim])
