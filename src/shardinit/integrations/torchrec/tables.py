"""A model's embedding tables before sharding: find them, check them, and record their `init_fn`."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchrec.modules.embedding_configs import DataType, data_type_to_dtype
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
)

from shardinit.deferred import record_initialiser
from shardinit.errors import ConfigError
from shardinit.init import LAYOUT_DEPENDENT, USE_TRUNC_NORMAL, is_legacy
from shardinit.model import join, named_modules, parents
from shardinit.recipe import Recipe, check_scratch

COLLECTIONS = (EmbeddingBagCollectionInterface, EmbeddingCollectionInterface)

_DATA_TYPES = (DataType.FP32, DataType.FP16, DataType.BF16)


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    draw_name: str
    paths: tuple[str, ...]  # of the collection
    collection: nn.Module
    holder: Any  # the collection's child that has the table as its `weight`
    init_fn: Callable[[Tensor], object]
    recipe: Recipe  # of `init_fn`

    @property
    def label(self) -> str:
        """Its name in errors, which no other tensor has."""
        return f"table {self.draw_name!r}"


def record_tables(model: nn.Module, max_scratch_bytes: int) -> list[Table]:
    """Return every table of `model`, with the recipe that its `init_fn` gives the global shape."""
    paths: dict[nn.Module, list[str]] = {}
    for path, module in named_modules(model):
        if isinstance(module, COLLECTIONS):
            paths.setdefault(module, []).append(path)
    found = [(collection, *pair) for collection in paths for pair in _tables_in(collection)]
    counts = Counter(config.name for _, config, _ in found)
    tables = []
    for collection, config, holder in found:
        # Tables of one name would be copies. All others keep the values that their name gives.
        name = join(paths[collection][0], config.name) if counts[config.name] > 1 else config.name
        recipe = _record(config, name, holder.weight, max_scratch_bytes)
        where, init_fn = tuple(paths[collection]), config.init_fn or _default(config)
        tables.append(Table(config.name, name, where, collection, holder, init_fn, recipe))
    return tables


def planned_sharding(plan: Any, path: str) -> Any:
    """Return how `plan` shards the table whose name ends `path`, or None if it does not."""
    shardings: Any = next((plan.plan[p] for p in parents(path) if p in plan.plan), {})
    return shardings.get(path.rpartition(".")[2])


def _tables_in(collection: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(collection, EmbeddingBagCollectionInterface):
        configs, holders = collection.embedding_bag_configs(), collection.embedding_bags
    else:
        configs, holders = collection.embedding_configs(), collection.embeddings
    return ((config, holders[config.name]) for config in configs)


def _record(config: Any, draw_name: str, weight: Tensor, max_scratch_bytes: int) -> Recipe:
    table = f"Table {draw_name!r}"
    if not weight.is_meta:
        raise ConfigError(
            f"{table} already has values, which sharding would lose. Build its collection with "
            "device=torch.device('meta'), or the model with shardinit.defer."
        )
    if config.data_type not in _DATA_TYPES:
        raise ConfigError(f"{table} has data_type {config.data_type}. Use FP32, FP16 or BF16.")
    if config.init_fn is not None and not callable(config.init_fn):
        raise ConfigError(
            f"{table} has init_fn={config.init_fn!r}, which is not callable. Pass a config string "
            "to create_init_fn."
        )
    if is_legacy(config.init_fn):
        raise ConfigError(f"{table} cannot be distributed: {LAYOUT_DEPENDENT}. {USE_TRUNC_NORMAL}")
    shape = (config.num_embeddings, config.embedding_dim)
    dtype = data_type_to_dtype(config.data_type)
    try:
        recipe = record_initialiser(config.init_fn or _default(config), shape, dtype, draw_name)
    except Exception as error:
        error.add_note(f"In the init_fn of table {draw_name!r}.")
        raise
    check_scratch(table, recipe, max_scratch_bytes)
    return recipe


def _default(config: Any) -> Any:
    """Return TorchRec's own `init_fn`, for a config whose `init_fn` was cleared."""
    return lambda weight: weight.uniform_(
        config.get_weight_init_min(), config.get_weight_init_max()
    )
