"""What a reader of any format returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

import torch
from torch import Tensor

from shardinit.checkpoint.lazy import Index, Lazy
from shardinit.errors import CheckpointError


@dataclass(frozen=True)
class Saved(Lazy):
    """One tensor of a checkpoint. Its repr is the same wherever the files lie."""

    key: str
    sizes: Index
    dtype: torch.dtype
    reader: Callable[["Saved", Tensor, Index], None] = field(repr=False, compare=False)

    @property
    def shape(self) -> Index:
        return self.sizes

    def read_(self, out: Tensor, offsets: Index) -> None:
        self.reader(self, out, offsets)


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a checkpoint by key. Files that reads leave open close with it."""

    tensors: Mapping[str, Saved]
    stamp: bytes  # equal for copies of one checkpoint; tells two steps of one run apart
    is_state_dict: bool  # saved from a live model, rather than in a layout for publishing


def saved_in(lazy: Lazy) -> list[Saved]:
    """The distinct saved tensors that `lazy` is arranged from."""
    return list(dict.fromkeys(leaf for leaf in lazy.leaves() if isinstance(leaf, Saved)))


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
