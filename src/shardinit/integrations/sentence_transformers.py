"""Refuse a `SentenceTransformer`, whose folder needs files that each of its modules writes."""

import sys
from collections.abc import Sequence

import torch
from torch import nn

from shardinit.errors import CheckpointError
from shardinit.model import named_modules
from shardinit.saving import OR_STATE_DICT, Folder, TiedTensors

_CLASSES = ("SentenceTransformer", "SparseEncoder", "CrossEncoder")


def make_folders(
    model: nn.Module, tied: TiedTensors, is_export: bool, dtype: torch.dtype | None
) -> Sequence[Folder]:
    """Raise for a model of sentence-transformers. Its export is a plain state dict."""
    library = sys.modules.get("sentence_transformers")  # without it, there is none
    classes = tuple(getattr(library, name) for name in _CLASSES if hasattr(library, name))
    if not is_export and isinstance(root := dict(named_modules(model))[""], classes):
        raise CheckpointError(
            f"sentence-transformers could not open this {type(root).__name__} from its weights "
            "alone. In one process, load its state dict into an unsharded one, and call that "
            f"one's save_pretrained. {OR_STATE_DICT}"
        )
    return ()
