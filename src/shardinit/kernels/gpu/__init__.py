"""The Triton backend. Only `kernel` and `launch` import Triton, and they load on demand."""

import os

from torch import Tensor

from shardinit.kernels.interface import KernelArgs


def fill_(out: Tensor, args: KernelArgs) -> None:
    """Fill a GPU tensor, or a CPU tensor in Triton's interpreter."""
    from shardinit.kernels.gpu import launch

    launch.fill_(out, args)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
