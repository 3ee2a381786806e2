"""Look inside TorchRec's sharded modules, with the private names of `internals.py`."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from shardinit._torch import child_dict, patched
from shardinit.integrations.torchrec import internals
from shardinit.model import canonical, join

_STATE_PREFIXES = {
    ShardedEmbeddingBagCollection: "embedding_bags",
    ShardedEmbeddingCollection: "embeddings",
}
FREE_ID = torch.iinfo(torch.int64).max
# For each kind of ZCH module: the tensor of its ids, and the value that marks a free row.
_FREE_ROWS = {internals.SORTED_IDS: FREE_ID, internals.HASHED_IDS: -1}


@contextmanager
def skipping_fills(collections: Iterable[nn.Module]) -> Iterator[None]:
    """On this thread, shard without filling.

    TorchRec would fill each shard from the table's default range, then with `init_fn`, and on an
    accelerator try to copy the unsharded collection in. No config is touched.
    """
    with ExitStack() as undo:
        for fill in internals.SHARD_FILLS:
            undo.enter_context(patched(*fill.place(), lambda self: None))
        for collection in collections:  # a deferred one remembers the device that it was given
            undo.callback(vars(collection).update, _device=internals.DEVICE.read(collection))
            vars(collection)["_device"] = torch.device("meta")
        yield


class ShardedTable(NamedTuple):
    path: str  # of the collection
    name: str
    collection: nn.Module
    kernel: str
    weight: Tensor  # its entry in the state dict, which aliases the live weights
    parameter: Tensor | None  # this rank's part of it, if any
    key: str  # in the collection's state dict

    @property
    def full_name(self) -> str:
        """Its name in the model's state dict."""
        return join(self.path, self.key)


def sharded_tables(module: nn.Module) -> Iterator[ShardedTable]:
    collection: Any
    for path, collection, prefix in sharded_collections(module):
        state, parameters = collection.state_dict(), dict(collection.named_parameters())
        for name, sharding in collection.module_sharding_plan.items():
            if (key := f"{prefix}.{name}.weight") in state:
                kernel, parameter = sharding.compute_kernel, parameters.get(key)
                yield ShardedTable(path, name, collection, kernel, state[key], parameter, key)


def sharded_collections(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield each sharded collection with its path and the prefix of its tables' keys."""
    for path, child in all_modules(module):
        for kind, prefix in _STATE_PREFIXES.items():
            if isinstance(child, kind):
                yield path, child, prefix


def sorted_id_maps(stages: Iterable[nn.Module]) -> dict[str, Any]:
    """Return this rank's shard of each id map that keeps its ids sorted, by its first path."""
    paths: dict[nn.Module, str] = {}
    for path, module in (item for stage in stages for item in all_modules(stage)):
        if isinstance(module, ShardedManagedCollisionCollection):
            for inner_path, inner in all_modules(module, path):
                if isinstance(inner, MCHManagedCollisionModule):
                    paths.setdefault(inner, inner_path)
    return {path: module for module, path in paths.items()}


def all_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules()`, which sharded modules override to hide their children."""
    yield canonical(path), module
    for name, child in child_dict(module).items():
        if child is not None:
            yield from all_modules(child, join(path, name))


def lookups_of(collection: Any) -> Iterator[Any]:
    """Yield the modules that hold a sharded collection's kernels. Each has `flush` and `purge`."""
    for lookup in internals.LOOKUPS.read(collection):
        yield lookup.module if isinstance(lookup, DistributedDataParallel) else lookup


def has_ids(id_map: nn.Module) -> bool:
    """Return whether a ZCH module with values has given any row to an id."""
    for target, free in _FREE_ROWS.items():
        if isinstance(id_map, target.owner() or ()) and not (ids := target.read(id_map)).is_meta:
            return bool((ids != free).any())
    return False
