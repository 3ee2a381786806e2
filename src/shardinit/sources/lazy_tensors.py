"""Lazy tensors, their sources, and the reader that divides a list of reads among those."""

import abc
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from shardinit.layout import Chunk
from shardinit.sources.checksums import Checksum, Tally, refuse_damaged

T = TypeVar("T")

Progress = Callable[[int], object]
"""Is called with the number of bytes just filled, on any thread but never on two at once."""


def no_progress(nbytes: int) -> None:
    """The `Progress` of a caller that shows none."""


@dataclass(frozen=True, eq=False, slots=True)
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
        checksum: What its file stores to verify it by, if we wrote that file.
        verify: False if the user has asked for no verification.
    """

    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    source: "Source" = field(repr=False)
    location: Any = field(repr=False)
    stamp: bytes = b""
    made_from: tuple["LazyTensor", ...] = ()
    checksum: Checksum | None = None
    verify: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check_headers(self) -> None:
        """Raise if its file cannot be trusted, as among the files of another save."""
        if self.checksum and self.verify:
            self.checksum.check_problem()

    def read_(self, out: Tensor, offsets: tuple[int, ...]) -> None:
        """Overwrite `out` with the window at `offsets`. For several windows, use one `Reader`."""
        with Reader() as reader:
            reader.read_many([Read(self, out, offsets)])

    def read(self) -> Tensor:
        """Return the whole tensor, on the CPU. It is verified if it has a checksum."""
        out = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        with Reader.verifying() as reader:
            reader.read_many([Read(self, out, (0,) * out.ndim)])
        return out


Tallies = dict[Checksum, tuple[LazyTensor, Tally]]
"""What a job's readers have read of each tensor that has a checksum. See `verify_reads`."""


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
    changes, since each check may ask a server. With `tallies`, it notes there what it reads.
    """

    def __init__(self, tallies: Tallies | None = None) -> None:
        self._tallies = tallies
        self._resources: dict[object, Any] = {}
        self._closing = contextlib.ExitStack()

    @staticmethod
    @contextlib.contextmanager
    def verifying() -> Iterator["Reader"]:
        """Yield a reader, and then verify the tensors that it has read whole, all by itself."""
        tallies: Tallies = {}
        with Reader(tallies) as reader:
            yield reader
        refuse_damaged(each for each, (_, tally) in tallies.items() if tally.contradicts(each))

    def sibling(self) -> "Reader":
        """Return a reader with the same tallies, which checks its files when its block ends."""
        return Reader(self._tallies)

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

    def tally(self, read: Read) -> Tally | None:
        """Note a read that is to be verified, and return where its source must add the hashes."""
        tensor, checksum = read.tensor, read.tensor.checksum
        if self._tallies is None or checksum is None or not tensor.verify:
            return None
        if checksum not in self._tallies:
            checksum.check_problem()
            self._tallies[checksum] = tensor, Tally()
        tally = self._tallies[checksum][1]
        tally.add_window(read.window, checksum.shape)
        return tally

    def resource(self, make: Callable[[], contextlib.AbstractContextManager[T]]) -> T:
        """Return what a source keeps for this job. `make()` is entered once, and ends with it."""
        if make not in self._resources:
            self._resources[make] = self._closing.enter_context(make())
        resource: T = self._resources[make]
        return resource
