"""`sparse_`, with an exact count of zeros in each column although no rank sees a whole column.

Each column has its own random permutation of the rows, which can be evaluated for one row alone.
An element is zero if its row's place in that permutation is below the count.
"""

import math
from collections.abc import Iterator

import torch
from torch import Generator, Tensor

from shardinit.init.filling import check_pieces, draw_piece_, number, overwriting
from shardinit.init.keys import choose_key, has_no_data
from shardinit.layout import Piece, chunks_of_shape
from shardinit.stream import Bits, Key, Normal, Window

_WORDS_PER_ROUND = 6
_CHUNK_NUMEL = 2**16  # a few int64 temporaries of 512 KiB each
_CHUNK_COLUMNS = 2**10


def sparse_(
    tensor: Tensor,
    sparsity: float,
    std: float = 0.01,
    generator: Generator | None = None,
    *,
    key: Key | None = None,
    window: Window | None = None,
) -> Tensor:
    """Fill a matrix normally, then zero `ceil(sparsity * rows)` random elements of each column.

    The count is exact over the global column, though the cost follows the local shard.

    Args:
        tensor: A plain tensor, `DTensor` or `ShardedTensor`. Only this rank's part is written.
        sparsity: The fraction of each column to zero.
        std: The standard deviation of the rest.
        generator: Gives the seed if there is no `key`; by default, torch's CPU generator does. All
            ranks of a distributed tensor must then call, and use the first one's seed.
        key: Decides the values, with no collective and no host sync. The same on every rank.
        window: Where a plain `tensor` lies in a larger one.

    Returns:
        `tensor`.

    Raises:
        TypeError: If an argument has the wrong type, or `tensor` an unsupported dtype.
        ValueError: If `tensor` is no matrix, `sparsity` is outside [0, 1], `std` is negative or not
            finite, `window` does not fit, or both `key` and `generator` are given.

    Examples:
        >>> key = shardinit.Key(0, "weight")
        >>> weight = shardinit.init.sparse_(torch.empty(8, 3), sparsity=0.25, key=key)
        >>> (weight == 0).sum(dim=0).tolist()
        [2, 2, 2]
    """
    with overwriting(tensor, key, window) as layout:
        shape, sparsity = layout.global_shape, number("sparsity", sparsity)
        if len(shape) != 2:
            raise ValueError(f"tensor must have 2 dims, but its shape is {shape}.")
        if not 0 <= sparsity <= 1:
            raise ValueError(f"sparsity must be between 0 and 1, but is {sparsity}.")
        normal = Normal(0.0, std)
        check_pieces(layout, tensor.dtype, normal)
        key = choose_key(key, generator, layout)
        # This is the name that the recorder gives to a tensor's second draw.
        second_key = None if key is None else Key(key.seed, f"{key.name}#1")
        zeros = math.ceil(sparsity * shape[0])
        for piece in layout.pieces:
            draw_piece_(piece, normal, key)
            for part in _in_chunks(piece):
                part.tensor.masked_fill_(_places(part, second_key) < zeros, 0)
    return tensor


def _in_chunks(piece: Piece) -> Iterator[Piece]:
    if has_no_data(piece.tensor):  # a recording must hold one draw, however large the tensor
        yield piece
        return
    width = min(piece.tensor.shape[1], _CHUNK_COLUMNS)
    for chunk in chunks_of_shape(piece.tensor.shape, (_CHUNK_NUMEL // width, width)):
        window = Window(piece.window.global_shape, chunk.shifted(piece.window.offsets).offsets)
        yield Piece(piece.tensor[chunk.slices], window)


def _places(part: Piece, key: Key | None) -> Tensor:
    """Return the place of each element's row in its column's permutation of all the rows."""
    (global_rows, global_columns), (top, left) = part.window.global_shape, part.window.offsets
    (rows, columns), device = part.tensor.shape, part.tensor.device
    count = _rounds(global_rows) * _WORDS_PER_ROUND
    words = torch.empty(count, columns, dtype=torch.int32, device=device)
    draw_piece_(Piece(words, Window((count, global_columns), (0, left))), Bits(), key)
    words = words.long() & 0x7FFFFFFF
    places = (_count(rows, device) + top).unsqueeze(1)
    for first in range(0, count, _WORDS_PER_ROUND):
        places = _shuffle(places, global_rows, words[first : first + _WORDS_PER_ROUND])
    return places


def _count(size: int, device: torch.device) -> Tensor:
    """Return `arange(size)`, from short ranges: a recording would replay a long one whole."""
    low = torch.arange(min(size, _CHUNK_NUMEL), device=device)
    if size <= _CHUNK_NUMEL:
        return low
    high = _count(-(-size // _CHUNK_NUMEL), device) * _CHUNK_NUMEL
    return (high.unsqueeze(1) + low).view(-1)[:size]


def _rounds(size: int) -> int:
    """Return how often to shuffle. A short range has few bits, and takes more rounds to mix."""
    return max(3, 64 // max(size.bit_length(), 3))


def _shuffle(x: Tensor, size: int, words: Tensor) -> Tensor:
    """Apply a bijection of `range(size)` that the 31-bit `words` choose.

    It scrambles a block at each end, whose length is a power of two and which together cover the
    range. Dealing even and odd numbers to the two halves then mixes the blocks, and the closing
    rotation makes every place equally likely for every row.
    """
    bits = max((size - 1).bit_length() - 1, 0)
    mask = 2**bits - 1
    for factor, shift in ((words[0] | 1, words[1]), (words[2] | 1, words[3])):
        mixed = (x * factor + shift) & mask
        mixed = mixed ^ (mixed >> max(bits // 2, 1))
        x = (size - 1) - torch.where(x <= mask, mixed, x)
    x = (x >> 1) + (x & 1) * ((size + 1) // 2)
    return (x + ((words[4] << 31) | words[5])) % size
