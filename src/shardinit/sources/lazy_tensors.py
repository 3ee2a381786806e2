"""Lazy tensors, their sources, and the reader that divides a list of reads among those."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from shardinit.layout import Chunk

T = TypeVar("T")

Progress = Callable[[int], object]
"""Is called with the number of bytes just filled, on any thread but never on two at once."""


def no_progress(nbytes: int) -> None:
    """The `Progress` of a caller that shows none."""


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A named tensor whose values stay in their source until a window is read.

    Attributes:
        key: Its name, in a checkpoint or a state dict.
        shape: Its global shape.
        dtype: The dtype that the source holds. A read may ask for another.
        source: Serves its reads, together with those of other tensors.
        location: What `source` needs in order to find this tensor.
        stamp: Ranks that have the same stamp for a key need not compare its values.
        made_from: If it is computed from tensors of a checkpoint, those tensors.
    """

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: "Source" = field(repr=False)
    location: Any = field(repr=False)
    stamp: bytes = b""
    made_from: tuple["LazyTensor", ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_(self, out: Tensor, offsets: tuple[int, ...]) -> None:
        """Overwrite `out` with the window at `offsets`. For several windows, use one `Reader`."""
        with Reader() as reader:
            reader.read_many([Read(self, out, offsets)])

    def read(self) -> Tensor:
        """Return the whole tensor, on the CPU."""
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_(out, (0,) * out.ndim)
        return out


class TensorWindow(NamedTuple):
    tensor: LazyTensor
    window: Chunk


class Read(NamedTuple):
    """Asks for the window of `tensor` that starts at `offsets` and has the shape of `out`.

    `out` may have any strides, dtype and device.
    """

    tensor: LazyTensor
    out: Tensor
    offsets: tuple[int, ...]

    @property
    def window(self) -> Chunk:
        return Chunk(self.offsets, tuple(self.out.shape))


class Source(abc.ABC):
    """Gives windows of lazy tensors. Tensors whose sources are equal are read in one call."""

    @abc.abstractmethod
    def read_many(self, reads: Sequence[Read], reader: "Reader", progress: Progress) -> None:
        """Overwrite each read's `out`, in any order. Other tensors are read through `reader`."""

    def prefetch(self, windows: Sequence[TensorWindow], reader: "Reader") -> None:  # noqa: B027
        """Prepare for `windows` to be read in many small parts. It only saves time."""


class Reader:
    """The reads of one job, which share threads and buffers.

    Trust the values only once the `with` block has ended: that is when files are checked for
    changes, since each check may ask a server.
    """

    def __init__(self) -> None:
        self._resources: dict[object, Any] = {}
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._closing.__exit__(kind, error, traceback)

    def read_many(self, reads: Iterable[Read], progress: Progress = no_progress) -> None:
        """Overwrite each read's `out`. No two of those may share an element."""
        by_source: dict[Source, list[Read]] = {}
        for read in reads:
            if read.out.numel():
                by_source.setdefault(read.tensor.source, []).append(read)
        for source, share in by_source.items():
            source.read_many(share, self, progress)

    def prefetch(self, windows: Iterable[TensorWindow]) -> None:
        """Tell the sources that `windows` are about to be read in many small parts."""
        by_source: dict[Source, list[TensorWindow]] = {}
        for window in windows:
            if 0 not in window.window.shape:
                by_source.setdefault(window.tensor.source, []).append(window)
        for source, share in by_source.items():
            source.prefetch(share, self)

    def resource(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> T:
        """Return what a source keeps for this job. `make()` is entered once, and ends with it."""
        if make not in self._resources:
            self._resources[make] = self._closing.enter_context(make())
        resource: T = self._resources[make]
        return resource
