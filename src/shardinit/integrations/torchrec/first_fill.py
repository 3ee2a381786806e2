"""Mark the values that TorchRec gives a table, to tell them from what set-up code writes later.

This file does not import TorchRec.
"""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from shardinit._torch import no_modes, patched
from shardinit.integrations.loaders import once_imported
from shardinit.recipe import Copy
from shardinit.recording import current_recording

# By module: the methods after which every table of a collection has TorchRec's own values.
_FILLS = {
    "torchrec.modules.embedding_modules": (
        ("EmbeddingBagCollection", "reset_parameters"),  # its constructor ends with this call
        ("EmbeddingCollection", "__init__"),
        ("EmbeddingCollection", "reset_parameters"),
    ),
    "torchrec.modules.fused_embedding_modules": (
        ("FusedEmbeddingBagCollection", "__init__"),
        ("FusedEmbeddingCollection", "__init__"),
    ),
}
_FILL_ID = "_shardinit_fill_id"


@dataclass(frozen=True, eq=False, slots=True)
class FirstFill(Copy):
    """A copy of a table onto itself. `distribute` puts the table's `init_fn` in its place."""

    fill_id: str = ""


def fill_id_of(holder: nn.Module) -> str | None:
    """The id of the last `FirstFill` of `holder.weight`. Copies and pickles of `holder` keep it."""
    return vars(holder).get(_FILL_ID)


@contextmanager
def marking_first_fills() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _FILLS:
            stack.enter_context(once_imported(name, _patched_module))
        yield


@contextmanager
def _patched_module(module: ModuleType) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, method in _FILLS[module.__name__]:
            stack.enter_context(_marking_after(getattr(module, kind), method))
        yield


@contextmanager
def _marking_after(kind: type, method: str) -> Iterator[None]:
    def fill(collection: Any, /, *args: Any, **kwargs: Any) -> None:
        original(collection, *args, **kwargs)
        is_pooled = hasattr(collection, "embedding_bags")
        for holder in (collection.embedding_bags if is_pooled else collection.embeddings).values():
            _mark(holder)

    with patched(kind, method, fill) as original:
        yield


def _mark(holder: Any) -> None:
    recording = current_recording()
    with no_modes():
        if holder.weight.is_meta:
            fill_id = vars(holder)[_FILL_ID] = uuid.uuid4().hex
            recording.assign(holder.weight, FirstFill(recording.view(holder.weight), True, fill_id))
