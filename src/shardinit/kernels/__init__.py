"""Fill one window of a draw."""

from shardinit.kernels.arguments import check_draw
from shardinit.kernels.backends import warmup
from shardinit.kernels.memory import allocate
from shardinit.kernels.op import DRAW_OP, decode_draw, draw_
from shardinit.kernels.selftest import check_backends

__all__ = ["DRAW_OP", "allocate", "check_backends", "check_draw", "decode_draw", "draw_", "warmup"]
