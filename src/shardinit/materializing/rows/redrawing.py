"""Draw some rows of a table again, at a cost that follows their number."""

from collections.abc import Callable

from torch import Tensor

from shardinit.deferred import record_initialiser
from shardinit.errors import RecordingError
from shardinit.layout import Piece, layout_of
from shardinit.materializing.rows.index_put import (
    Rows,
    announce_write,
    check_rows,
    mark_changed,
    put_rows_,
)
from shardinit.recipe import MAX_SCRATCH_BYTES, Recipe, check_scratch, replay_rows, saved_in
from shardinit.stream import Key, Window, check_key


def init_rows_(
    table: Tensor,
    rows: Tensor,
    init_fn: Callable[[Tensor], object],
    *,
    key: Key,
    window: Window | None = None,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> Tensor:
    """Give some rows of a table the values that a fill of the whole table would give them.

    No collectives, no host syncs. The cost follows the number of rows, except for steps that need
    the whole table, such as QR.

    Args:
        table: A plain tensor, `DTensor` or `ShardedTensor`.
        rows: Global row numbers, as for `index_put_`.
        init_fn: Any callable that fills a tensor in place. It is recorded on the global shape,
            and never sees the table.
        key: The key of the whole table's fill.
        window: Where a plain `table` lies in a larger one.
        max_scratch_bytes: The memory limit for steps that need the whole table.

    Returns:
        `table`.

    Raises:
        TypeError: If an argument has the wrong type, or `rows` is not int64 or int32.
        ValueError: If `table` is a scalar, or `window` does not fit it.
        RuntimeError: If a row is out of range. On a GPU, a device-side assertion fails instead.
        RecordingError: If `init_fn` cannot be replayed, or needs over `max_scratch_bytes`.
        UninitializedError: If `init_fn` leaves elements unwritten.

    Example:
        >>> key, rows = shardinit.Key(0, "users"), torch.tensor([3, -1])
        >>> table = shardinit.init_rows_(torch.zeros(100, 8), rows, nn.init.normal_, key=key)
        >>> whole = shardinit.init.normal_(torch.empty(100, 8), key=key)
        >>> torch.equal(table[rows], whole[rows])
        True
    """
    check_key(key)
    if not callable(init_fn):
        raise TypeError(
            f"init_fn must be callable, not {init_fn!r}. Pass a config string to create_init_fn."
        )
    layout = layout_of(table, window)
    checked = check_rows(rows, layout.global_shape)
    recipe = record_initialiser(init_fn, layout.global_shape, table.dtype, key.name)
    check_scratch("The table", recipe, max_scratch_bytes)  # also on a rank with no piece
    if any(not piece.tensor.is_cpu for piece in layout.pieces):
        _check_saved_fit(recipe, max_scratch_bytes)
    if rows.numel():
        announce_write(table)
        for piece in layout.pieces:
            _replay_rows_(
                piece, checked.to(piece.tensor.device), recipe, key.seed, max_scratch_bytes
            )
    mark_changed(table)
    return table


def _check_saved_fit(recipe: Recipe, limit: int) -> None:
    if (count := sum(saved.nbytes for saved in saved_in(recipe.view))) > limit:
        raise RecordingError(
            f"init_fn reads {count:,} bytes of a checkpoint, which all go to the table's device, "
            f"since the host does not see the rows; max_scratch_bytes is {limit:,}. Raise it, or "
            "read the rows yourself and write them with index_put_."
        )


def _replay_rows_(piece: Piece, rows: Rows, recipe: Recipe, seed: int, limit: int) -> None:
    def values_at(places: Tensor) -> Tensor:
        numbers, columns = rows.numbers[places], piece.slices[1:]
        return replay_rows(recipe, numbers, columns, seed=seed, max_scratch_bytes=limit)

    put_rows_(piece, rows, values_at)
