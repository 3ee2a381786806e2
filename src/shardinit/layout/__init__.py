"""Which windows of a tensor this rank holds, and agreement between the ranks that hold it."""

from shardinit.layout.pieces import Layout, Piece, layout_of
from shardinit.layout.ranks import Ranks
from shardinit.layout.torch_internals import is_distributed

__all__ = ["Layout", "Piece", "Ranks", "is_distributed", "layout_of"]
