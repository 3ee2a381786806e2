"""Every use of TorchRec's private API."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbedding,
    BaseBatchedEmbeddingBag,
)
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from shardinit._torch import child_dict, patched
from shardinit.layout import Piece, layout_of

_STATE_PREFIXES = {
    ShardedEmbeddingBagCollection: "embedding_bags",
    ShardedEmbeddingCollection: "embeddings",
}


@contextmanager
def skipping_fills(collections: Iterable[nn.Module]) -> Iterator[None]:
    """On this thread, shard without filling.

    TorchRec would fill each shard from the table's default range, then with `init_fn`, and on an
    accelerator try to copy the unsharded collection in. No config is touched.
    """
    with ExitStack() as undo:
        for kernel in (BaseBatchedEmbedding, BaseBatchedEmbeddingBag):
            undo.enter_context(patched(kernel, "init_parameters", lambda kernel: None))
        for sharded in _STATE_PREFIXES:
            undo.enter_context(patched(sharded, "reset_parameters", lambda collection: None))
        for collection in collections:  # a deferred one remembers the device that it was given
            undo.callback(vars(collection).update, _device=collection.device)
            vars(collection)["_device"] = torch.device("meta")
        yield


def sharded_tables(module: nn.Module) -> dict[str, tuple[Piece, ...]]:
    """This rank's pieces of each sharded table under `module`. They alias the live weights."""
    found: dict[str, tuple[Piece, ...]] = {}
    for collection in all_modules(module):
        for kind, prefix in _STATE_PREFIXES.items():
            if isinstance(collection, kind):
                found |= _pieces_by_table(collection, prefix)
    return found


def all_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Like `module.modules()`, which sharded modules override to hide their children."""
    yield module
    for child in child_dict(module).values():
        if child is not None:
            yield from all_modules(child)


def _pieces_by_table(collection: Any, prefix: str) -> dict[str, tuple[Piece, ...]]:
    state = collection.state_dict()
    keys = {name: f"{prefix}.{name}.weight" for name in collection.module_sharding_plan}
    return {name: layout_of(state[key]).pieces for name, key in keys.items() if key in state}
