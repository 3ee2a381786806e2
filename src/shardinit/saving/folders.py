"""Describe the folder that a model's library opens. `integrations/` knows the libraries."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import filterfalse

import torch
from torch import nn

from shardinit.errors import CheckpointError
from shardinit.formats import STATE_DICT_METADATA
from shardinit.model import PICKLED_SUFFIX, is_extra_state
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

FOLDER_MAKERS: list[
    Callable[[nn.Module, TiedTensors, bool, torch.dtype | None], Sequence[Folder]]
] = []
"""Each answers `folders_for` for the models of one library, and returns nothing for others."""

FLOAT32_KEEPERS: list[Callable[[nn.Module, Collection[str], torch.dtype], Iterable[str]]] = []
"""Each returns those of the names that one library's loader would not cast to the dtype."""

OR_STATE_DICT = "To write the state dict with no config, pass as_state_dict=True."


def folders_for(
    model: nn.Module,
    tied: TiedTensors,
    *,
    is_export: bool = False,
    dtype: torch.dtype | None = None,
) -> Sequence[Folder]:
    """Return what the `save_pretrained` of the model's library would write, or the state dict.

    With `is_export`, return the one folder that docs/reference/cli.md specifies for an export.
    `dtype` is what `tied` was cast to, for the config.

    Raises:
        CheckpointError: If the library would not reopen that as this model.
    """
    if not tied:
        raise CheckpointError(
            f"{type(model).__name__} has no parameter or persistent buffer to write."
        )
    answers = (make(model, tied, is_export, dtype) for make in FOLDER_MAKERS)
    try:
        return next(filter(None, answers), None) or [state_dict_folder(tied)]
    except CheckpointError:
        raise
    except Exception as error:  # from the library's checks and conversions, or the user's class
        raise CheckpointError(
            f"The library of this {type(model).__name__} cannot save it, or build it again from "
            f"its config. {type(error).__name__}: {str(error).strip()}\n{OR_STATE_DICT}"
        ) from error


def state_dict_folder(tied: TiedTensors) -> Folder:
    """Return the model's own tensors, marked so that loading converts none of them."""
    return Folder([names[0] for names in tied], metadata=STATE_DICT_METADATA)


def kept_in_float32(model: nn.Module, tied: TiedTensors, dtype: torch.dtype) -> set[str]:
    """Return the names that the classes in `model` keep in float32 when the rest has `dtype`."""
    names = [tensor.key for each in tied for tensor in each]
    try:
        return {name for keep in FLOAT32_KEEPERS for name in keep(model, names, dtype)}
    except Exception as error:  # from the user's class
        raise CheckpointError(
            f"This {type(model).__name__} cannot be built again from its config, to see what it "
            f"keeps in float32. {type(error).__name__}: {str(error).strip()}\nLeave dtype out."
        ) from error


def in_dtype(tied: TiedTensors, dtype: torch.dtype, kept: Set[str]) -> TiedTensors:
    """Cast the floating-point tensors, except `kept`, extra state, and float8 or float4 codes."""

    def is_cast(tensor: LazyTensor) -> bool:
        is_float = tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1
        return is_float and tensor.key not in kept and not is_extra_state(tensor.key)

    return [
        [replace(tensor, dtype=dtype) for tensor in names] if all(map(is_cast, names)) else names
        for names in tied
    ]


def without_lost_state(folders: Sequence[Folder]) -> tuple[list[Folder], list[str]]:
    """Return `folders` without the extra state that could not be pickled, and its names."""

    def is_lost(t: LazyTensor) -> bool:
        return t.key.endswith(PICKLED_SUFFIX) and is_extra_state(t.key) and not t.nbytes

    lost = [tensor.key for each in folders for tensor in each.tensors if is_lost(tensor)]
    kept = [replace(each, tensors=list(filterfalse(is_lost, each.tensors))) for each in folders]
    return kept, [key.removesuffix(PICKLED_SUFFIX) for key in lost]
