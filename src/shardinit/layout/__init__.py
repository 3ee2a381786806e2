"""Where the elements of a tensor are: on which rank, and where in its storage.

- A *window* is a rectangular part of a global tensor.
- A *piece* is a plain tensor that holds one window. A rank's shard is usually one piece, but a
  strided shard is several, and a rank may have none.
- A *chunk* is a part of a tensor that is small enough to work on at once.
- A *strided region* is an offset, a shape and strides: a view without its storage.
"""

from shardinit.layout.chunking import Chunk, chunks, chunks_of_shape
from shardinit.layout.pieces import (
    Layout,
    Piece,
    has_no_values,
    is_distributed,
    layout_of,
    local_tensors,
    ranks_of,
)
from shardinit.layout.regions import CopyRequest, StridedRegion, split, translate
from shardinit.layout.splits import runs_held, splits_by_dim
from shardinit.layout.windows import as_windows, direct_out
