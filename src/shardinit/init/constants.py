"""The initialisers that draw nothing. They take `key=` like the others, and ignore it.

Each writes only the local shard, with no scratch, no collective and no host sync.
"""

from numbers import Integral, Number

from torch import Tensor

from shardinit.init.filling import check_no_overlap, overwriting
from shardinit.layout import Piece
from shardinit.stream import Key, Window


def constant_(
    tensor: Tensor, val: float, *, key: Key | None = None, window: Window | None = None
) -> Tensor:
    """Fill `tensor` with `val`.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        val: A number.
        key: Ignored, since nothing is random.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `window` does not fit.

    Examples:
        >>> shardinit.init.constant_(torch.empty(2), 0.5).tolist()
        [0.5, 0.5]
    """
    if not isinstance(val, Number | Tensor):
        raise TypeError(f"val must be a number, not {val!r}.")
    with overwriting(tensor, key, window) as layout:
        for piece in layout.pieces:
            piece.tensor.fill_(val)
    return tensor


def ones_(tensor: Tensor, *, key: Key | None = None, window: Window | None = None) -> Tensor:
    """Fill `tensor` with 1.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        key: Ignored, since nothing is random.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `window` does not fit.

    Examples:
        >>> shardinit.init.ones_(torch.empty(2)).tolist()
        [1.0, 1.0]
    """
    return constant_(tensor, 1, key=key, window=window)


def zeros_(tensor: Tensor, *, key: Key | None = None, window: Window | None = None) -> Tensor:
    """Fill `tensor` with 0.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        key: Ignored, since nothing is random.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `window` does not fit.

    Examples:
        >>> shardinit.init.zeros_(torch.empty(2)).tolist()
        [0.0, 0.0]
    """
    with overwriting(tensor, key, window) as layout:
        for piece in layout.pieces:
            piece.tensor.zero_()
    return tensor


def eye_(tensor: Tensor, *, key: Key | None = None, window: Window | None = None) -> Tensor:
    """Fill a matrix with the identity.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        key: Ignored, since nothing is random.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `tensor` is no matrix, its elements share memory, or `window` does not fit.

    Examples:
        >>> shardinit.init.eye_(torch.empty(1, 3), window=shardinit.Window((3, 3), (1, 0))).tolist()
        [[0.0, 1.0, 0.0]]
    """
    with overwriting(tensor, key, window) as layout:
        if len(layout.global_shape) != 2:
            raise ValueError(f"tensor must have 2 dims, but its shape is {layout.global_shape}.")
        check_no_overlap(layout)
        for piece in layout.pieces:
            row, column = piece.window.offsets
            piece.tensor.zero_().diagonal(row - column).fill_(1)
    return tensor


def dirac_(
    tensor: Tensor, groups: int = 1, *, key: Key | None = None, window: Window | None = None
) -> Tensor:
    """Fill a convolution's weight so that each of its `groups` passes its input through.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        groups: The convolution's number of groups.
        key: Ignored, since nothing is random.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If `tensor` does not have 3, 4 or 5 dims, its elements share memory, `groups` is
            no positive integer that divides dim 0, or `window` does not fit.

    Examples:
        >>> shardinit.init.dirac_(torch.empty(1, 1, 3)).tolist()
        [[[0.0, 1.0, 0.0]]]
    """
    with overwriting(tensor, key, window) as layout:
        shape = layout.global_shape
        if len(shape) not in (3, 4, 5):
            raise ValueError(f"tensor must have 3, 4 or 5 dims, but its shape is {shape}.")
        if not isinstance(groups, Integral) or groups < 1 or shape[0] % groups:
            raise ValueError(
                f"groups must be a positive int that divides dim 0 of {shape}, but is {groups!r}."
            )
        check_no_overlap(layout)
        for piece in layout.pieces:
            _dirac_piece_(piece, group_rows=shape[0] // groups)
    return tensor


def _dirac_piece_(piece: Piece, group_rows: int) -> None:
    matrix = piece.tensor.zero_()
    shape, offsets = piece.window.global_shape, piece.window.offsets
    for size, offset in zip(shape[2:], offsets[2:], strict=True):
        centre = size // 2 - offset
        if not 0 <= centre < matrix.shape[2]:
            return
        matrix = matrix.select(2, centre)
    row, column = offsets[:2]
    for group_start in range(row - row % group_rows, row + len(matrix), group_rows):
        first = max(group_start, row)
        block = matrix[first - row : group_start + group_rows - row]
        block.diagonal(first - group_start - column).fill_(1)
