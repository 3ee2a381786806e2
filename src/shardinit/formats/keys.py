"""A checkpoint's entries under other keys, for commands that have no model to match them to."""

import io
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from shardinit.errors import CheckpointError
from shardinit.formats.checkpoints import Checkpoint, ExtraState
from shardinit.messages import listed
from shardinit.model import PICKLED_SUFFIX, canonical
from shardinit.sources import LazyTensor, in_memory

_T = TypeVar("_T", LazyTensor, ExtraState)


def under_prefix(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    """Return the entries under the dotted `prefix`, without it and without wrappers' names."""
    head = f"{prefix.strip('.')}." if prefix.strip(".") else ""

    def picked(entries: Mapping[str, _T]) -> dict[str, _T]:
        result: dict[str, _T] = {}
        for key, entry in entries.items():
            if key.startswith(head):
                if (name := canonical(key.removeprefix(head))) in result:
                    raise CheckpointError(
                        f"{checkpoint.name} has {name!r} twice, once inside a wrapper. Pick one "
                        "with --prefix."
                    )
                result[name] = replace(entry, key=name)
        return result

    if not (tensors := picked(checkpoint.tensors)):
        heads = dict.fromkeys(key.partition(".")[0] for key in checkpoint.tensors)
        advice = f" under {head!r}. Its keys start with {listed(heads)}" if heads else ""
        raise CheckpointError(f"{checkpoint.name} has no tensor{advice}.")
    return replace(checkpoint, tensors=tensors, extra_state=picked(checkpoint.extra_state))


def with_extra_state_as_tensors(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """Return the tensors, and the extra state in the form that `save` gives it. That is read."""
    tensors = dict(checkpoint.tensors)
    for key, entry in checkpoint.extra_state.items():
        if isinstance(value := entry.read(), Tensor):
            tensors[key] = in_memory(key, value)
        elif value is not None:
            torch.save(value, stream := io.BytesIO())
            content = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
            tensors[key + PICKLED_SUFFIX] = in_memory(key + PICKLED_SUFFIX, content)
    return tensors
