"""The folders that model libraries open. `integrations/` has a `Library` for each."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import nn

from shardinit.sources import LazyTensor


@dataclass(frozen=True)
class Folder:
    """What to write, so that a model's library can open it."""

    tensors: Sequence[LazyTensor]
    texts: Mapping[str, str] = field(default_factory=dict)  # by file name
    stem: str = "model"  # of the weights' file names
    subfolder: str = ""
    is_adapter: bool = False  # so it has no base model, and its library reads no index
    metadata: Mapping[str, str] = field(default_factory=dict)  # for each file's header
    clashes: Collection[str] = ()  # files that would make the library open something else


class Library(Protocol):
    def to_saved(self, model: nn.Module, tied: Sequence[Sequence[LazyTensor]]) -> Folder | None:
        """What `export` writes for a model of this library, given each tensor under all names."""
        return None

    def to_pretrained(
        self, model: nn.Module, tied: Sequence[Sequence[LazyTensor]]
    ) -> Sequence[Folder]:
        """What the library's own `save_pretrained` would write, or nothing for another's model."""
        return ()


LIBRARIES: list[Library] = []
