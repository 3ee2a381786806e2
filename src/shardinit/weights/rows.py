"""Draw some rows of a table again, at a cost that follows their number."""

from collections.abc import Callable

from torch import Tensor

from shardinit.deferred import record_initialiser
from shardinit.layout import Piece, layout_of
from shardinit.recipe import MAX_SCRATCH_BYTES, Recipe, check_scratch, replay_rows
from shardinit.stream import Key, Window, check_key
from shardinit.weights.index_put import Rows, check_rows, mark_changed, put_rows_


def init_rows_(
    table: Tensor,
    rows: Tensor,
    init_fn: Callable[[Tensor], object],
    *,
    key: Key,
    window: Window | None = None,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
) -> Tensor:
    """Give the global `rows` what a fill of the whole table by `init_fn` under `key` gives them.

    `init_fn` is any callable that fills a tensor in place. It is recorded on the global shape, and
    never sees the table. `rows` are as for `index_put_`. No collectives, no host syncs.
    Only steps that need the whole table, such as QR, cost more than the rows: `max_scratch_bytes`
    bounds those.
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
    if rows.numel():
        for piece in layout.pieces:
            _replay_rows_(
                piece, checked.to(piece.tensor.device), recipe, key.seed, max_scratch_bytes
            )
    mark_changed(table)
    return table


def _replay_rows_(piece: Piece, rows: Rows, recipe: Recipe, seed: int, limit: int) -> None:
    def values_at(places: Tensor) -> Tensor:
        numbers, columns = rows.numbers[places], piece.slices[1:]
        return replay_rows(recipe, numbers, columns, seed=seed, max_scratch_bytes=limit)

    put_rows_(piece, rows, values_at)
