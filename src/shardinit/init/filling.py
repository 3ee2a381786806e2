"""What every initialiser does: find the pieces held here, check them, and draw into them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real

import torch
from torch import Tensor

from shardinit.init.keys import has_no_data, keys_are_deferred
from shardinit.kernels import check_draw, draw_
from shardinit.layout import Layout, Piece, is_plain_shard, layout_of
from shardinit.stream import Distribution, Key, Normal, Window, check_key


@contextmanager
def overwriting(tensor: Tensor, key: Key | None, window: Window | None) -> Iterator[Layout]:
    """Yield the layout whose pieces the block writes, then tell autograd that `tensor` changed."""
    if key is not None:
        check_key(key)
    with torch.no_grad():
        layout = layout_of(tensor, window)
        if keys_are_deferred() and is_plain_shard(tensor) and has_no_data(tensor):
            # Record one global tensor. Window by window, each would get a draw of its own.
            whole = torch.empty(layout.global_shape, dtype=tensor.dtype, device="cpu")
            yield layout_of(whole)
            for piece in layout.pieces:
                piece.tensor.copy_(whole[piece.slices])
        else:
            yield layout
    # A distributed tensor does not share its version counter with its pieces.
    torch.autograd.graph.increment_version(tensor)


def number(name: str, value: object) -> float:
    """Return an argument as a float. Like torch, take NumPy scalars and one-element tensors."""
    if isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1):
        return float(value)
    raise TypeError(f"{name} must be a real number, not {value!r}.")


def scale(name: str, value: object) -> float:
    """Return an argument that must be finite and not negative, as a float."""
    result = number(name, value)
    if not 0 <= result < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but is {result}.")
    return result


def check_pieces(layout: Layout, dtype: torch.dtype, distribution: Distribution) -> None:
    """Raise if the draw cannot be made. A rank with no piece raises too, so that none waits."""
    held = [piece.tensor for piece in layout.pieces]
    for tensor in held or [torch.empty(0, dtype=dtype, device="meta")]:
        check_draw(tensor, distribution)


def check_no_overlap(layout: Layout) -> None:
    """Raise if elements of a piece share memory, whatever its dtype."""
    for piece in layout.pieces:
        if not piece.tensor.is_contiguous():
            shape, strides = piece.tensor.shape, piece.tensor.stride()
            twin = torch.empty_strided(shape, strides, dtype=torch.float32, device="meta")
            check_draw(twin, Normal(0.0, 1.0))


def draw_piece_(piece: Piece, distribution: Distribution, key: Key | None) -> None:
    """Overwrite `piece` with its window of the draw. No collectives, no host syncs."""
    value = None if key is None else key.value
    draw_(piece.tensor, distribution, value, piece.window.start, piece.window.steps)
