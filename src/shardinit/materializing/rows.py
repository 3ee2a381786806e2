"""Write or redraw global rows of a plain or sharded table, without making the host wait.

Dropping the rows held elsewhere would take `nonzero`, whose size the host must read. So each of
them becomes a write that changes nothing instead, and every shape is known in advance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardinit._torch import assert_async
from shardinit.deferred import record_initialiser
from shardinit.errors import RecordingError
from shardinit.layout import Piece, is_distributed, layout_of
from shardinit.recipe import MAX_SCRATCH_BYTES, Recipe, check_scratch, replay_rows, saved_in
from shardinit.stream import Key, Window, check_key

_BEFORE_WRITES = WeakIdKeyDictionary()  # by table


@dataclass(frozen=True, eq=False)
class Rows:
    """A flat list of global rows, wrapped into the table, and whether all were in range."""

    numbers: Tensor
    in_range: Tensor

    def to(self, device: torch.device) -> "Rows":
        return Rows(_moved(self.numbers, device), _moved(self.in_range, device))


def index_put_(
    table: Tensor,
    rows: Tensor,
    values: Tensor,
    *,
    accumulate: bool = False,
    window: Window | None = None,
) -> Tensor:
    """Do this rank's part of `table[rows] = values`, or of `+=`. No collectives, no host syncs.

    Each rank skips the rows that it does not hold, so give a row to every rank that holds part of
    it. Autograd does not record the write.

    Args:
        table: A plain tensor, `DTensor` or `ShardedTensor`.
        rows: A plain int64 or int32 tensor of global row numbers, which may be negative.
        values: A plain tensor of the table's dtype, which broadcasts to whole global rows.
        accumulate: Whether to add. A repeated row then gets the sum of its values, and otherwise
            the last.
        window: Where a plain `table` lies in a larger one.

    Returns:
        `table`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If `table` is a scalar, `values` does not broadcast, or `window` does not fit.
        RuntimeError: If a row is out of range. On a GPU, a device-side assertion fails instead.
            Nothing is written.

    Examples:
        >>> window = shardinit.Window((4, 1), offsets=(2, 0))  # rows 2 and 3 of 4
        >>> rows, values = torch.tensor([0, 3]), torch.tensor([[5.0], [7.0]])
        >>> shardinit.index_put_(torch.zeros(2, 1), rows, values, window=window).tolist()
        [[0.0], [7.0]]
    """
    layout = layout_of(table, window)
    checked = _check_rows(rows, layout.global_shape)
    flat = _flat_values(values, table.dtype, rows.shape, layout.global_shape[1:])
    if len(flat):
        announce_write(table)
    for piece in layout.pieces:
        device = piece.tensor.device
        local_values = _moved(flat[(slice(None), *piece.slices[1:])], device)
        write_ = _add_rows_ if accumulate else _put_last_rows_
        if len(flat):
            write_(piece, checked.to(device), local_values)
    _mark_changed(table)
    return table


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

    Examples:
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
    checked = _check_rows(rows, layout.global_shape)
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
    _mark_changed(table)
    return table


def _check_rows(rows: Tensor, global_shape: tuple[int, ...]) -> Rows:
    """Wrap negative rows, and assert on their device that all are in range."""
    if not global_shape:
        raise ValueError("table must have at least 1 dim, but is a scalar.")
    _check_plain("rows", rows)
    if rows.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"rows must be int64 or int32 row numbers, not {rows.dtype}.")
    size, numbers = global_shape[0], rows.reshape(-1).long()
    in_range = ((numbers >= -size) & (numbers < size)).all()
    assert_async(in_range, "rows holds a number that is out of range for the global table.")
    return Rows(numbers.remainder(max(size, 1)), in_range)


def _put_rows_(piece: Piece, rows: Rows, values_at: Callable[[Tensor], Tensor]) -> None:
    """Write the rows that `piece` holds, with `values_at(places in rows)`.

    `rows` must not be empty, and the values of equal rows must be equal.
    """
    local, held = _locate(piece, rows)
    # A row held elsewhere repeats a write that is held here, or else writes a row's own value back.
    places = torch.arange(len(held), device=held.device)
    places = torch.where(held, places, held.to(torch.uint8).argmax())
    targets = local.index_select(0, places)
    values = torch.where(held.any(), values_at(places), piece.tensor.index_select(0, targets[:1]))
    piece.tensor.index_put_((targets,), values)


def before_row_writes(table: Tensor, prepare: Callable[[], object]) -> None:
    """Have `prepare` called before rows of `table` are written, as a cache in front of it needs.

    `prepare` is kept as long as `table` lives, so it must not hold on to it.
    """
    _BEFORE_WRITES[table] = prepare


def announce_write(table: Tensor) -> None:
    if not torch.compiler.is_compiling() and (prepare := _BEFORE_WRITES.get(table)):
        prepare()


def _mark_changed(table: Tensor) -> None:
    """Move the version of a distributed table, which does not share it with its pieces."""
    if is_distributed(table) and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(table)


def _put_last_rows_(piece: Piece, rows: Rows, values: Tensor) -> None:
    # Torch lets any of a repeated row's values win, so replicas could drift apart.
    ordered, order = rows.numbers.sort(stable=True)
    last = order[torch.searchsorted(ordered, rows.numbers, right=True) - 1]
    _put_rows_(piece, rows, lambda places: values.index_select(0, last[places]))


def _add_rows_(piece: Piece, rows: Rows, values: Tensor) -> None:
    local, held = _locate(piece, rows)
    elsewhere = ~held.view(-1, *[1] * (values.dim() - 1))
    values = values.masked_fill(elsewhere, -0.0)  # x + -0.0 is x, also where x is a signed zero
    if values.is_cpu and values.dtype == torch.float32:
        piece.tensor.index_add_(0, local, values)  # index_put_ would add in the threads' order
    else:
        piece.tensor.index_put_((local,), values, accumulate=True)


def _locate(piece: Piece, rows: Rows) -> tuple[Tensor, Tensor]:
    """Return a valid local row for each of `rows`, and whether it is really that row."""
    local, size = rows.numbers - piece.window.offsets[0], piece.tensor.shape[0]
    return local.remainder(size), (local >= 0) & (local < size) & rows.in_range


def _flat_values(
    values: Tensor, dtype: torch.dtype, rows_shape: tuple[int, ...], row_shape: tuple[int, ...]
) -> Tensor:
    _check_plain("values", values)
    if values.dtype != dtype:
        raise TypeError(f"values has dtype {values.dtype}, but the table has {dtype}. Cast it.")
    shape = (*rows_shape, *row_shape)
    pairs = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.dim() > len(shape) or not all(have == 1 or have == want for have, want in pairs):
        raise ValueError(
            f"values has shape {tuple(values.shape)}, which does not broadcast to {shape}: one "
            "whole global row for each of rows."
        )
    return values.detach().expand(shape).reshape(math.prod(rows_shape), *row_shape)


def _check_plain(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or is_distributed(tensor):
        raise TypeError(f"{name} must be a plain torch.Tensor, not {type(tensor).__name__}.")


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    # Only a copy to CUDA is safe to leave running; one to the CPU could be read too early.
    return tensor.to(device, non_blocking=device.type == "cuda")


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

    _put_rows_(piece, rows, values_at)
