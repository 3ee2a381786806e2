"""How a model library translates the tensors of its checkpoints into those of a model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn


@dataclass(frozen=True)
class Conversion:
    """Saved tensors under the names, and in the shapes, that a model has for them."""

    tensors: Mapping[str, Tensor]
    never_saved: Collection[str] = ()  # the model's library leaves these to the constructor
    # Keys that fit no tensor: the name that each would have, or None if the library ignores it.
    unmatched: Mapping[str, str | None] = field(default_factory=dict)


class Converter(Protocol):
    def __call__(
        self, model: nn.Module, saved: Conversion, wanted: Collection[str], /
    ) -> Conversion:
        """Translate the keys and layouts that the library publishes into those of `model`.

        Return `saved` for another library's model. This runs while recording, so any torch code
        will do, and nothing is read.
        """


CONVERTERS: list[Converter] = []  # each takes the result of the one before
