"""Fill one window of a draw with the bits that `stream` defines, on any device.

    draw_(out, Normal(0.0, 0.02), key.value, window.start, window.steps)

`draw_` checks its arguments and runs the kernel for `out.device`: C++ on the CPU (`native.py`),
Triton on a GPU (`gpu/`), or NumPy (`reference.py`). All give the same bits, which `probing.py`
checks against pinned vectors. `allocate` gives memory that is about to be overwritten.
`hashing.py` has the sum behind fingerprints and checksums.
"""

from shardinit.kernels.arguments import check_draw
from shardinit.kernels.backends import forced_backend, warmup
from shardinit.kernels.hashing import GAMMA, MODULUS, chunk_numel, memory_sum, signed, window_sum
from shardinit.kernels.library import PATHS, load_library, supported_paths
from shardinit.kernels.memory import allocate, release_freed_memory, share_huge_pages
from shardinit.kernels.op import DRAW_OP, decode_draw, draw_
from shardinit.kernels.selftest import check_backends
from shardinit.kernels.threads import one_thread
