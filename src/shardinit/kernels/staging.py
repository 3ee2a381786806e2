"""Fill a tensor on a device that has no kernel, through a small buffer on the CPU."""

from torch import Tensor

from shardinit.kernels.interface import Kernel, KernelArgs, in_chunks
from shardinit.kernels.memory import allocate

STAGING_BYTES = 4 * 2**20


def fill_staged_(cpu_kernel: Kernel, out: Tensor, args: KernelArgs) -> None:
    """Each copy waits for the device, since the next part reuses the buffer."""
    length = min(out.numel(), STAGING_BYTES // out.element_size())
    if args.row_starts is not None:  # their copy on the CPU counts as scratch too
        length = min(length, STAGING_BYTES // 8 * (out.numel() // len(out)))
    buffer = allocate((length,), out.dtype, "cpu")
    for part, part_args in in_chunks(out.data, args, length):
        staged = buffer[: part.numel()].view(part.shape)
        row_starts = None if part_args.row_starts is None else part_args.row_starts.cpu()
        cpu_kernel(staged, part_args._replace(row_starts=row_starts))
        part.copy_(staged)
