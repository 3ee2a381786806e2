"""What a reader of any format returns."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from shardinit.checkpoint.reads import queueing_into, read_windows, requests_for
from shardinit.checkpoint.stored import Index, InFiles
from shardinit.dtypes import copy_
from shardinit.errors import CheckpointError
from shardinit.layout import Chunk


@dataclass(frozen=True, eq=False)
class Saved:
    """One tensor of a checkpoint, whose values are fetched a window at a time."""

    key: str
    shape: Index
    dtype: torch.dtype
    reader: InFiles | Callable[["Saved", Tensor, Index], None] = field(repr=False)
    stamp: bytes = b""  # ranks that have the same one for a key need not compare its values
    made_from: tuple["Saved", ...] = ()  # for one that is in no file itself

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_(self, out: Tensor, offsets: Index) -> None:
        """Overwrite `out`, of any strides, dtype and device, with the window at `offsets`."""
        if not isinstance(self.reader, InFiles):
            with queueing_into(()):  # it may look at what it reads
                self.reader(self, out, offsets)
        elif out.numel():
            read_windows(self.reader.windows(out, offsets))

    def read(self) -> Tensor:
        """All of it, on the CPU."""
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_(out, (0,) * out.ndim)
        return out


@dataclass(frozen=True)
class ExtraState:
    """What a module's `get_extra_state` returned, under the key `<module>._extra_state`."""

    key: str
    read: Callable[[], object]


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint by key. A file closes with the last of its tensors."""

    tensors: Mapping[str, Saved]
    is_state_dict: bool  # saved from a live model, rather than in a layout for publishing
    extra_state: Mapping[str, ExtraState] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # of a single safetensors file


def expect(windows: Iterable[tuple[Saved, Chunk]]) -> None:
    """Have the system fetch into its page cache, all at once, what will be read bit by bit."""
    reads = [
        read
        for saved, window in windows
        if isinstance(saved.reader, InFiles) and 0 not in window.shape
        for read in saved.reader.windows(torch.empty(window.shape, device="meta"), window.offsets)
    ]
    for request in requests_for(reads):
        for start in request.starts:
            request.file.expect(start, request.length)


def in_memory(key: str, tensor: Tensor) -> Saved:
    return Saved(key, tuple(tensor.shape), tensor.dtype, partial(_copy_window_, tensor.detach()))


def unreadable(key: str, shape: Index, problem: str) -> Saved:
    """A tensor that is an error only if somebody wants its values."""
    return Saved(key, shape, torch.float32, partial(_refuse, problem))


def _copy_window_(tensor: Tensor, saved: Saved, out: Tensor, offsets: Index) -> None:
    copy_(out, tensor[Chunk(offsets, tuple(out.shape)).slices])


def _refuse(problem: str, saved: Saved, out: Tensor, offsets: Index) -> None:
    raise CheckpointError(
        f"{problem} Convert it, or leave it out with key_map={{{saved.key!r}: None}} and "
        "initialise it through allow_missing."
    )
