"""What the core asks of model libraries. `integrations/` answers, with one adapter for each."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from shardinit.sources import LazyTensor


@dataclass(frozen=True)
class Conversion:
    """Saved tensors under the names, and in the shapes, that a model has for them."""

    tensors: Mapping[str, Tensor]
    never_saved: Collection[str] = ()  # the model's library leaves these to the constructor
    # Keys that fit no tensor: the name that each would have, or None if the library ignores it.
    unmatched: Mapping[str, str | None] = field(default_factory=dict)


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


@dataclass(frozen=True)
class AdaptedExperts:
    """A module that changes the weights of stacked experts, and then calls them."""

    inner: nn.Module  # the experts, or another such module
    interleaved: Collection[Tensor]  # its matrices whose column `j` belongs to expert `j % count`
    attributes: Mapping[str, object]  # to set on it while it sees only one rank's experts


class Adapter:
    """The defaults change nothing. An adapter must not import its library before it is in use."""

    def plain_module_path(self, path: str) -> str:
        """A Python module's dotted path as a person would write it in a pattern."""
        return path

    def while_recording(self) -> AbstractContextManager[object]:
        """Entered for each recording, to make the library's loaders give deferred tensors."""
        return nullcontext()

    def shard(self, model: nn.Module, config: object) -> bool:
        """Shard `model` if `config` is the library's own kind of config, and say whether it was."""
        return False

    def kept_in_float32(self, model: nn.Module, dtype: torch.dtype) -> Collection[str]:
        """The canonical names of the parameters that mixed precision must not cast to `dtype`."""
        return ()

    def describes_layout(self, name: str) -> bool:
        """Whether this entry of a state dict says how the model is sharded, and holds no value."""
        return False

    def is_cache(self, value: object) -> bool:
        """Whether `forward` adds to this argument, so that recomputation must not pass it."""
        return False

    def ties_in_init(self, module: nn.Module) -> bool:
        """Whether the module's own initialisation ties its weights."""
        return False

    def from_saved(
        self, model: nn.Module, saved: Conversion, wanted: Collection[str]
    ) -> Conversion:
        """Translate the keys and layouts that the library publishes into those of `model`.

        It runs while recording, so any torch code will do, and nothing is read.
        """
        return saved

    def to_saved(self, model: nn.Module, tied: Sequence[Sequence[LazyTensor]]) -> Folder | None:
        """What `export` writes for a model of this library, given each tensor under all names."""
        return None

    def to_pretrained(
        self, model: nn.Module, tied: Sequence[Sequence[LazyTensor]]
    ) -> Sequence[Folder]:
        """What the library's own `save_pretrained` would write, or nothing for another's model."""
        return ()

    def adapted_experts(self, module: nn.Module, ranks: int) -> AdaptedExperts | None:
        """How `module` works on experts that are split over `ranks`, if it is an adapter of theirs.

        Raises `ValueError`, with the rest of a sentence about `module`, if it cannot.
        """
        return None


ADAPTERS: list[Adapter] = []
