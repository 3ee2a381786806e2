"""The protocol for parts of a model that another library has sharded, as TorchRec does tables.

Their parameters are bare shards. Only their state dict knows the offsets, so `load` cannot fill
them.
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from torch import Tensor, nn

from shardinit.ranks import Ranks
from shardinit.sources import LazyTensor
from shardinit.training.states import State


class ShardedParts:
    """One library's parts of a model. This base class stands for a model that has none.

    Attributes:
        modules: The modules in the parts. Their buffers are the library's to keep.
        skippable: The names that the library adds to those that `resume(skip=...)` takes.
    """

    modules: Collection[nn.Module] = ()
    skippable: Collection[str] = ()

    def tensors(self) -> Mapping[str, Tensor]:
        """Return the parts' state dict, by name in the model. It shares their memory."""
        return {}

    def states(self, given: Mapping[str, object]) -> Mapping[str, State]:
        """Return what the parts keep besides, and the user's `given` objects do not hold."""
        return {}

    def check(
        self, saved: Mapping[str, LazyTensor], skipped: Collection[str], ranks: Ranks
    ) -> Callable[[], object]:
        """Raise on every rank if the `saved` values of `tensors` do not fit. Collective.

        Return what all ranks call once those and the tensors of every `State` are filled.
        """
        return lambda: None

    def prepare(self) -> Mapping[str, Tensor]:
        """Return those of `tensors` that take saved values, ready to be overwritten."""
        return {}

    def cut_out(self) -> contextlib.AbstractContextManager[object]:
        """Return a block in which the model lacks the parts, so that `load` takes the rest."""
        return contextlib.nullcontext()


PART_FINDERS: list[Callable[[Sequence[nn.Module]], ShardedParts | None]] = []
"""Each gets the model's stages, and answers if its library has sharded parts of them."""


def sharded_parts(stages: Sequence[nn.Module]) -> ShardedParts:
    """Return the parts of `stages` that another library has sharded."""
    return next(filter(None, (find(stages) for find in PART_FINDERS)), ShardedParts())
