"""A ring of buffers, for values that need a cast, other strides or another device."""

import ctypes
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.kernels import allocate
from shardinit.storage.stored import Request

_ALL_MEMORY = ctypes.c_char * 2**46


def memory_at(address: int, count: int) -> memoryview:
    """Return a view of raw memory. `Tensor.numpy` would stop FSDP from resizing the storage."""
    return memoryview(_ALL_MEMORY.from_address(address)).cast("B")[:count]


@dataclass
class Buffer:
    memory: Tensor
    copied: torch.cuda.Event | None = None  # until then, a GPU may still be reading it

    def fetch(self, request: Request) -> None:
        """Read the bytes of `request` into this buffer. Any thread may call it."""
        request.fetch_into(memory_at(self.memory.data_ptr(), request.nbytes))

    def deliver(self, request: Request) -> None:
        """Copy the fetched values to `request.out`. If that is on a GPU, the GPU does the cast."""
        assert request.layout is not None
        (dtype, strides), out = request.layout, request.out
        values = self.memory[: request.nbytes]
        if out.is_cuda:
            values = values.to(out.device, non_blocking=True)
            self.copied = torch.cuda.Event()
            self.copied.record(torch.cuda.current_stream(out.device))
        copy_(out, values.view(dtype).as_strided(out.shape, strides))


class Ring:
    """At most `size` buffers, made on demand. Only the thread that owns it may use it."""

    def __init__(self, size: int, nbytes: int, *, is_pinned: bool) -> None:
        self._unmade, self._nbytes, self._is_pinned = size, nbytes, is_pinned
        self._free: deque[Buffer] = deque()

    def take(self) -> Buffer:
        """Return a free buffer. This waits for a GPU only if it is still reading all of them."""
        oldest = self._free[0] if self._free else None
        if self._unmade and (oldest is None or (oldest.copied and not oldest.copied.query())):
            self._unmade -= 1
            if self._is_pinned:
                return Buffer(
                    torch.empty(self._nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                )
            return Buffer(allocate((self._nbytes,), torch.uint8, "cpu"))
        buffer = self._free.popleft()
        if buffer.copied:
            buffer.copied.synchronize()
        return buffer

    @property
    def has_buffer(self) -> bool:
        return bool(self._free or self._unmade)

    def give_back(self, buffer: Buffer) -> None:
        self._free.append(buffer)
