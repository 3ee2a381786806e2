"""Fill one window of a draw."""

from shardinit.kernels.arguments import check_draw
from shardinit.kernels.backends import check_backends, warmup
from shardinit.kernels.memory import allocate
from shardinit.kernels.op import DRAW_OP, decode_draw, draw_

__all__ = ["DRAW_OP", "allocate", "check_backends", "check_draw", "decode_draw", "draw_", "warmup"]
