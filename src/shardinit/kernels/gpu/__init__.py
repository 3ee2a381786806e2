"""The Triton backend. Only `kernel` and `launch` import Triton, and they load on demand."""

import os

from torch import Tensor

from shardinit.kernels.job import Job


def fill_(out: Tensor, job: Job) -> None:
    """Fill a GPU tensor, or a CPU tensor in Triton's interpreter."""
    from shardinit.kernels.gpu import launch

    launch.fill_(out, job)


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
