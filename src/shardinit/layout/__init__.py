"""Where the elements of a tensor are: on which rank, and where in its storage.

- A *window* is a rectangular part of a global tensor.
- A *piece* is a plain tensor that holds one window. A rank's shard is usually one piece, but a
  strided shard is several, and a rank may have none.
- A *plain shard* is a plain tensor of the local shape, whose attributes name its windows.
- A *chunk* is a part of a tensor that is small enough to work on at once.
- A *strided region* is an offset, a shape and strides: a view without its storage.

`layout_of(tensor).pieces` is the way to reach a plain or sharded tensor's local data. A *kind* of
sharded tensor is one file with a `ShardedKind`, as `dtensors.py` and `sharded_tensors.py` are.
"""

from shardinit.layout import dtensors, sharded_tensors  # each registers its kind
from shardinit.layout.chunking import Chunk, chunks, chunks_of_shape
from shardinit.layout.dtensors import as_replicated, is_partial, is_window_held
from shardinit.layout.pieces import (
    Layout,
    Piece,
    ShardedKind,
    can_be_deferred,
    has_no_values,
    is_distributed,
    kind_of,
    layout_of,
    local_tensors,
    ranks_of,
    register_kind,
)
from shardinit.layout.plain_shards import (
    SHARD_ATTRIBUTES,
    PlainShard,
    first_holders,
    global_shape_of,
    holds_no_window,
    is_plain_shard,
    with_zero_padding_,
)
from shardinit.layout.regions import CopyRequest, StridedRegion, split, translate
from shardinit.layout.splits import Split, in_order_applied, runs_held, splits_by_dim
from shardinit.layout.windows import as_windows, direct_out
