"""Fill one window of a draw."""

from shardinit.kernels.arguments import check_draw
from shardinit.kernels.backends import forced_backend, warmup
from shardinit.kernels.library import PATHS, load_library, supported_paths
from shardinit.kernels.memory import allocate, share_huge_pages
from shardinit.kernels.op import DRAW_OP, decode_draw, draw_
from shardinit.kernels.selftest import check_backends
from shardinit.kernels.threads import one_thread
