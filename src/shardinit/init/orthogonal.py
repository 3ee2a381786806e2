"""The one initialiser that needs the whole tensor."""

import math

import torch
from torch import Generator, Tensor

from shardinit.init.filling import check_pieces, draw_piece_, number, overwriting
from shardinit.init.keys import choose_key, has_no_data, keys_are_deferred
from shardinit.kernels import one_thread
from shardinit.layout import Piece
from shardinit.stream import Key, Normal, Window


def orthogonal_(
    tensor: Tensor,
    gain: float = 1,
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
    max_scratch_bytes: int = 2 * 2**30,
) -> Tensor:
    """Fill `tensor`, with its dims after the first flattened, with a (semi-)orthogonal matrix.

    Every rank that holds a part factorises the whole matrix, on one CPU thread. The last bits
    can depend on the processor and the version of torch.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        gain: A factor on the values, as from `calculate_gain`.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.
        max_scratch_bytes: The memory limit. It takes up to three times the whole matrix's size.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `tensor` has under 2 dims, `gain` is not finite, `max_scratch_bytes` is too
            small, `window` does not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.orthogonal_(torch.empty(4, 8), key=key)
        >>> torch.allclose(weight @ weight.T, torch.eye(4), atol=1e-5)
        True
    """
    with overwriting(tensor, key, window) as layout:
        shape, gain = layout.global_shape, number("gain", gain)
        if len(shape) < 2:
            raise ValueError(f"tensor must have at least 2 dims, but its shape is {shape}.")
        if not math.isfinite(gain):
            raise ValueError(f"gain must be finite, but is {gain}.")
        check_pieces(layout, tensor.dtype, Normal(0.0, 1.0))
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        rows, columns = shape[0], math.prod(shape[1:])
        # A recording is replayed later, under the limit of whoever replays it.
        on_meta = any(has_no_data(piece.tensor) for piece in layout.pieces)
        if not on_meta:
            _check_scratch(rows, columns, dtype, max_scratch_bytes)
        key = choose_key(key, generator, layout)
        if layout.pieces and (keys_are_deferred() or not on_meta):
            whole = _orthogonal_matrix(rows, columns, dtype, key).mul_(gain).view(shape)
            for piece in layout.pieces:
                # CUDA stages pageable memory before the call returns, so it may be freed at once.
                piece.tensor.copy_(whole[piece.slices], non_blocking=piece.tensor.is_cuda)
    return tensor


def _check_scratch(rows: int, columns: int, dtype: torch.dtype, limit: int) -> None:
    needed = (2 * rows * columns + min(rows, columns) ** 2) * dtype.itemsize  # the draw, Q and R
    if needed > limit:
        raise ValueError(
            f"orthogonal_ factorises the whole {rows} x {columns} matrix on each rank, which needs "
            f"{needed:,} bytes, but max_scratch_bytes is {limit:,}. Raise it, or use another "
            "initialiser."
        )


def _orthogonal_matrix(rows: int, columns: int, dtype: torch.dtype, key: Key | None) -> Tensor:
    """Return a uniformly random matrix with orthonormal rows or columns, whichever are fewer."""
    gaussian = torch.empty(rows, columns, dtype=dtype, device="cpu")
    draw_piece_(Piece(gaussian, Window((rows, columns), (0, 0))), Normal(0.0, 1.0), key)
    wide = rows < columns
    with one_thread():
        q, r = torch.linalg.qr(gaussian.t() if wide else gaussian)
    # Q is uniform only once the signs that LAPACK chose for R's diagonal are taken out.
    q.mul_(r.diagonal().sign())
    result: Tensor = q.t() if wide else q
    return result
