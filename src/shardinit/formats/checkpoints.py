"""What a reader of any format returns."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardinit.sources import LazyTensor


@dataclass(frozen=True)
class ExtraState:
    """What a module's `get_extra_state` returned, under the key `<module>._extra_state`."""

    key: str
    read: Callable[[], object]


def _no_config(name: str) -> None:
    return None


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint by key. A file closes with the last of its tensors."""

    tensors: Mapping[str, LazyTensor]
    is_state_dict: bool  # saved from a live model, rather than in a layout for publishing
    extra_state: Mapping[str, ExtraState] = field(default_factory=dict)
    metadata: Mapping[str, str] = field(default_factory=dict)  # of a single safetensors file
    name: str = "The checkpoint"  # for messages, so it holds no secret of a URL
    # Returns a JSON file of the folder that was opened, by its name, or None if there is none.
    read_config: Callable[[str], dict[str, Any] | None] = field(default=_no_config, repr=False)


CheckpointLike = str | os.PathLike[str] | Checkpoint
"""A path, a URL, a hub name, or a checkpoint that is open already."""
