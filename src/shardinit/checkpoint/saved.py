"""What a reader of any format returns."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import torch
from torch import Tensor

from shardinit.dtypes import copy_
from shardinit.errors import CheckpointError
from shardinit.layout import Chunk

Index = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Saved:
    """One tensor of a checkpoint, whose values are fetched a window at a time."""

    key: str
    shape: Index
    dtype: torch.dtype
    reader: Callable[["Saved", Tensor, Index], None] = field(repr=False)
    stamp: bytes = b""  # equal for copies of one checkpoint; tells two steps of one run apart
    made_from: tuple["Saved", ...] = ()  # for one that is in no file itself

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_(self, out: Tensor, offsets: Index) -> None:
        """Overwrite `out`, of any strides, dtype and device, with the window at `offsets`."""
        self.reader(self, out, offsets)


@dataclass(frozen=True)
class ExtraState:
    """What a module's `get_extra_state` returned, under the key `<module>._extra_state`."""

    key: str
    read: Callable[[], object]


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint by key. Files that reads leave open close with it."""

    tensors: Mapping[str, Saved]
    is_state_dict: bool  # saved from a live model, rather than in a layout for publishing
    extra_state: Mapping[str, ExtraState] = field(default_factory=dict)


def in_memory(key: str, tensor: Tensor) -> Saved:
    def read_(saved: Saved, out: Tensor, offsets: Index) -> None:
        copy_(out, tensor.detach()[Chunk(offsets, tuple(out.shape)).slices])

    return Saved(key, tuple(tensor.shape), tensor.dtype, read_)


def file_inside(index: Path, name: str) -> Path:
    """The file that `index` calls `name`. It may be a link, as in the hub's cache."""
    as_typed = PureWindowsPath(name)  # knows both separators, and drives
    if as_typed.anchor or ".." in as_typed.parts:
        raise CheckpointError(
            f"{index} points outside its folder, at {name!r}. Keep all the files in one folder."
        )
    path = index.parent / name
    if not path.is_file():
        raise CheckpointError(
            f"{index} points at {name!r}, which is missing. Copy or download the checkpoint again."
        )
    return path
