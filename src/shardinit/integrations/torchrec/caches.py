"""Write rows of `fused_uvm_caching` tables, whose state dict gives only the store behind a cache.

Lookups and the fused optimiser work on the cached copy of a row, which a flush or an eviction
writes back over the store. So a row that is written to the store must not be in the cache.
"""

import functools
import weakref

from torch import nn

from shardinit.integrations.torchrec.torchrec_internals import (
    lookups_of,
    sharded_collections,
    sharded_tables,
)
from shardinit.materializing import before_row_writes


def empty_caches(model: nn.Module) -> None:
    """Write cached rows back to their tables and drop them, so that a write to a table counts.

    Call it before you write to a `fused_uvm_caching` table, at a time when no batch is between its
    lookup or prefetch and its backward. `index_put_` and `init_rows_` do it themselves for the
    tables in the state dict of a model from `distribute`. No collectives.

    Args:
        model: A model that TorchRec has sharded, or a part of one. Other kernels have no cache.

    Raises:
        ValueError: If `model` holds no sharded collection.

    Examples:
        On every rank, after `init_process_group`:

        >>> from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
        >>> from shardinit.integrations.torchrec import distribute, empty_caches
        >>> table = EmbeddingBagConfig(100, 8, "users", feature_names=["user"])
        >>> model = distribute(shardinit.defer(EmbeddingBagCollection, [table]), seed=0)
        >>> empty_caches(model)
    """
    found = sharded_collections(model) if isinstance(model, nn.Module) else ()
    if not (collections := dict.fromkeys(collection for _, collection, _ in found)):
        raise ValueError(
            f"This {type(model).__name__} holds no sharded collection. Pass the result of "
            "distribute or DistributedModelParallel."
        )
    for collection in collections:
        for lookup in lookups_of(collection):
            lookup.flush()
            lookup.purge()  # alone, it would lose what the optimiser did to the cached rows


def watch_cached_tables(model: nn.Module) -> None:
    """Make `index_put_` and `init_rows_` empty the cache of a table before they write to it."""
    for table in sharded_tables(model):
        if table.kernel == "fused_uvm_caching":
            collection = weakref.ref(table.collection)
            for tensor in (table.weight, table.parameter):
                if tensor is not None:
                    before_row_writes(tensor, functools.partial(_empty_if_alive, collection))


def _empty_if_alive(collection: weakref.ref[nn.Module]) -> None:
    if (alive := collection()) is not None:
        empty_caches(alive)
