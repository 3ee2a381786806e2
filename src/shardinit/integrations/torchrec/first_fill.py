"""Mark the values that TorchRec gives a table, to tell them from what set-up code writes later.

This file does not import TorchRec.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from shardinit._torch import no_modes
from shardinit.integrations.loaders import Gates
from shardinit.integrations.torchrec.internals import FIRST_FILLS
from shardinit.recipe import Copy
from shardinit.recording import current_recording

_FILL_ID = "_shardinit_fill_id"


@dataclass(frozen=True, eq=False, slots=True)
class FirstFill(Copy):
    """A copy of a table onto itself. `distribute` puts the table's `init_fn` in its place."""

    fill_id: str = ""


def fill_id_of(holder: nn.Module) -> str | None:
    """The id of the last `FirstFill` of `holder.weight`. Copies and pickles of `holder` keep it."""
    return vars(holder).get(_FILL_ID)


def _marking_after(
    fill: Callable[..., None], collection: Any, /, *args: Any, **kwargs: Any
) -> None:
    fill(collection, *args, **kwargs)
    is_pooled = hasattr(collection, "embedding_bags")
    for holder in (collection.embedding_bags if is_pooled else collection.embeddings).values():
        _mark(holder)


def _mark(holder: Any) -> None:
    recording = current_recording()
    with no_modes():
        if holder.weight.is_meta:
            fill_id = vars(holder)[_FILL_ID] = uuid.uuid4().hex
            recording.assign(holder.weight, FirstFill(recording.view(holder.weight), fill_id))


GATES = Gates(dict.fromkeys(FIRST_FILLS, _marking_after))
