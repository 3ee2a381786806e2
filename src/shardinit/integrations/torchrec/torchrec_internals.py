"""Every use of TorchRec's private API."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbedding,
    BaseBatchedEmbeddingBag,
)
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from shardinit.errors import ConfigError
from shardinit.init.patching import patched
from shardinit.layout import Piece, layout_of
from shardinit.stream import Window

_STATE_PREFIXES = {
    ShardedEmbeddingBagCollection: "embedding_bags",
    ShardedEmbeddingCollection: "embeddings",
}
# The others are key-value stores, which make up a row when it is first read.
_KERNELS_IN_MEMORY = ("dense", "fused", "fused_triton", "fused_uvm", "fused_uvm_caching")


@contextmanager
def skipping_fills(collections: Iterable[nn.Module]) -> Iterator[set[str]]:
    """On this thread, shard without filling. Yields the tables whose fills were skipped here.

    TorchRec would fill each shard from the table's default range, then with `init_fn`, and on an
    accelerator try to copy the unsharded collection in. No config is touched.
    """
    skipped: set[str] = set()

    def skip_kernel(kernel: Any) -> None:
        skipped.update(table.name for table in kernel.config.embedding_tables)

    with ExitStack() as undo:
        for kernel in (BaseBatchedEmbedding, BaseBatchedEmbeddingBag):
            undo.enter_context(patched(kernel, "init_parameters", skip_kernel))
        for sharded in _STATE_PREFIXES:
            undo.enter_context(patched(sharded, "reset_parameters", lambda collection: None))
        for collection in collections:  # a deferred one remembers the device that it was given
            undo.callback(vars(collection).update, _device=collection.device)
            vars(collection)["_device"] = torch.device("meta")
        yield skipped


def sharded_tables(module: nn.Module) -> dict[str, tuple[Piece, ...]]:
    """This rank's pieces of each sharded table under `module`. They alias the live weights."""
    found = {}
    for collection in all_modules(module):
        for kind, prefix in _STATE_PREFIXES.items():
            if isinstance(collection, kind):
                found |= _pieces_by_table(collection, prefix)
    return found


def all_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Like `module.modules()`, which sharded modules override to hide their children."""
    yield module
    for child in module._modules.values():
        if child is not None:
            yield from all_modules(child)


def _pieces_by_table(collection: Any, prefix: str) -> dict[str, tuple[Piece, ...]]:
    for name, sharding in collection.module_sharding_plan.items():
        if sharding.compute_kernel not in _KERNELS_IN_MEMORY:
            raise ConfigError(
                f"Table {name!r} uses the {sharding.compute_kernel} kernel, whose rows cannot be "
                "filled in advance. Plan it with a fused or dense kernel."
            )
    state = collection.state_dict()
    keys = {name: f"{prefix}.{name}.weight" for name in collection.module_sharding_plan}
    return {name: _pieces(state[key]) for name, key in keys.items() if key in state}


def _pieces(weight: Any) -> tuple[Piece, ...]:
    if not isinstance(weight, DTensor):
        return layout_of(weight).pieces
    # With output_dtensor, the local tensor lists the shards, and the placements are only nominal.
    shards: Any = weight._local_tensor
    return tuple(
        Piece(shard.detach(), Window(weight.shape, offsets))
        for shard, offsets in zip(shards.local_shards(), shards.local_offsets(), strict=True)
        if shard.numel()
    )
