"""Copy shards to host memory that is kept from one step to the next, and write from there."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from shardinit._torch import has_own_data
from shardinit.exchange import Catalog, Exchange
from shardinit.layout import Piece
from shardinit.ranks import Ranks
from shardinit.saving import MAX_FILE_BYTES, Folder, write
from shardinit.sources import LazyTensor

_MIN_FILE_BYTES = 2**27
_FILES_PER_RANK = 2  # each file has one writer, and files are of uneven sizes
_NOTHING = Catalog({}, {}, {}, ())


class HostMemory:
    """Hands out copies. Those of one snapshot are overwritten by the next."""

    def __init__(self) -> None:
        self._free: dict[object, list[Tensor]] = {}
        self._used: dict[object, list[Tensor]] = {}
        self._copies: dict[object, tuple[Tensor, Tensor]] = {}  # the source keeps its address
        self._devices: set[torch.device] = set()

    def copies(self, pieces: Iterable[Piece]) -> tuple[Piece, ...]:
        """Return copies of `pieces`, which have their values after `finish`."""
        return tuple(Piece(self._copy(piece.tensor), piece.window) for piece in pieces)

    def finish(self) -> None:
        """Wait for the copies, and free the memory that this snapshot did not need."""
        for device in self._devices:
            torch.accelerator.current_stream(device).synchronize()
        self._free, self._used, self._copies, self._devices = self._used, {}, {}, set()

    def _copy(self, tensor: Tensor) -> Tensor:
        kind = tensor.shape, tensor.dtype, tensor.device
        is_plain = has_own_data(tensor) and not tensor.is_conj() and not tensor.is_neg()
        view = (tensor.data_ptr(), tensor.stride(), kind) if is_plain else id(tensor)
        if view not in self._copies:  # as it is for the second name of a tie
            is_pinned = tensor.device.type in ("cuda", "xpu")
            if free := self._free.get(kind):
                out = free.pop()
            else:
                shape, dtype = tensor.shape, tensor.dtype
                out = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=is_pinned)
            if is_pinned:
                self._devices.add(tensor.device)
            self._used.setdefault(kind, []).append(out)
            self._copies[view] = tensor, out.copy_(tensor, non_blocking=is_pinned)
        return self._copies[view][1]


class NoCopies(HostMemory):
    """For a write during which nothing trains."""

    def copies(self, pieces: Iterable[Piece]) -> tuple[Piece, ...]:
        return tuple(pieces)


class Snapshots(Exchange):
    """The source of whichever snapshot is being written, so that a plan of files serves many."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(_NOTHING, ranks)
        self._writers = ranks

    @contextlib.contextmanager
    def serving(self, catalog: Catalog) -> Iterator[None]:
        """Give the tensors of `catalog` in the block, and hold none of them afterwards."""
        super().__init__(catalog, self._writers)
        try:
            yield
        finally:
            super().__init__(_NOTHING, self._writers)

    def tensor(
        self, key: str, shape: Sequence[int], dtype: torch.dtype, location: str
    ) -> LazyTensor:
        """Return the tensor whose pieces `write` will be given under `location`."""
        return LazyTensor(key, tuple(shape), dtype, self, location)

    def write(
        self, folders: Sequence[Folder], path: Path, pieces: Mapping[str, tuple[Piece, ...]]
    ) -> None:
        """Write `folders` in one commit. Collective. Each element is in one rank's `pieces`."""
        nbytes = sum(tensor.nbytes for folder in folders for tensor in folder.tensors)
        files = _FILES_PER_RANK * max((group.size() for group in self._writers.groups), default=0)
        limit = min(max(nbytes // files, _MIN_FILE_BYTES), MAX_FILE_BYTES) if files else None
        with self.serving(Catalog({}, pieces, {}, ())):
            write(
                folders,
                path,
                force=True,
                max_file_bytes=limit or MAX_FILE_BYTES,
                ranks=self._writers,
                exchange=self,
            )
