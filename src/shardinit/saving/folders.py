"""Describe the folder that a model's library opens. `integrations/` knows the libraries."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from shardinit.errors import CheckpointError
from shardinit.sources import LazyTensor


@dataclass(frozen=True)
class Folder:
    """One set of weights, and the small files that go beside it.

    Attributes:
        tensors: The weights, under the keys that they get in the files.
        small_files: The bytes of other files, such as configs, by name.
        stem: How the names of the weights' files and of their index start.
        subfolder: Where all these files go, within the folder that is written.
        is_adapter: Whether this is an adapter. It gets one file, as its loaders read no index.
        is_always_indexed: Whether even a single file gets a number and an index.
        metadata: Strings for the index and for each file's header.
        clashes: The names of files that would make the folder open as another model.
    """

    tensors: Sequence[LazyTensor]
    small_files: Mapping[str, bytes] = field(default_factory=dict)
    stem: str = "model"
    subfolder: str = ""
    is_adapter: bool = False
    is_always_indexed: bool = False
    metadata: Mapping[str, str] = field(default_factory=dict)
    clashes: Collection[str] = ()


TiedTensors = Sequence[Sequence[LazyTensor]]
"""A model's state dict: a list for each tensor, with a lazy tensor for each of its names."""

FOLDER_MAKERS: list[Callable[[nn.Module, TiedTensors, bool], Sequence[Folder]]] = []
"""Each answers `folders_for` for the models of one library, and returns nothing for others."""


def folders_for(
    model: nn.Module, tied: TiedTensors, *, is_export: bool = False
) -> Sequence[Folder]:
    """Return what the `save_pretrained` of the model's library would write, or the state dict.

    With `is_export`, return the one folder that docs/cli.md specifies for an export.
    """
    if not tied:
        raise CheckpointError(
            f"{type(model).__name__} has no parameter or persistent buffer to write."
        )
    answers = (make(model, tied, is_export) for make in FOLDER_MAKERS)
    return next(filter(None, answers), None) or [Folder([names[0] for names in tied])]
