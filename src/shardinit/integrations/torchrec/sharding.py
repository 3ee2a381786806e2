"""`distribute`: materialise the dense parts, let TorchRec shard the tables, and fill the shards."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardedModule, ShardingPlan

from shardinit.deferred import forget, set_attribute_
from shardinit.errors import ConfigError, UninitializedError
from shardinit.integrations.torchrec.caches import watch_cached_tables
from shardinit.integrations.torchrec.cpu_sequences import (
    check_dense_sequences,
    plan_without_dense_sequences,
)
from shardinit.integrations.torchrec.dense import dense_part
from shardinit.integrations.torchrec.id_maps import check_boundaries, id_map_pieces, sort_id_maps
from shardinit.integrations.torchrec.recipes import choose_recipes
from shardinit.integrations.torchrec.tables import COLLECTIONS, Table, record_tables
from shardinit.integrations.torchrec.torchrec_internals import (
    ShardedTable,
    all_modules,
    sharded_tables,
    skipping_fills,
)
from shardinit.kernels import allocate
from shardinit.layout import Piece, layout_of
from shardinit.materializing import (
    Init,
    KeyMap,
    Rules,
    Spread,
    before_row_writes,
    check_device,
    fill,
    materialize,
)
from shardinit.model import join
from shardinit.parallel import take_first_replica_, unsharded_replicas
from shardinit.ranks import Ranks, rank_device
from shardinit.recipe import MAX_SCRATCH_BYTES, Recipe, ReplayJob, check_scratch
from shardinit.stream import Key

# The others are key-value stores, which make up a row when it is first read.
_KERNELS_IN_MEMORY = ("dense", "fused", "fused_triton", "fused_uvm", "fused_uvm_caching")


def distribute(
    module: nn.Module,
    *,
    seed: int,
    init: Init | None = None,
    rules: Rules | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    key_map: KeyMap | None = None,
    allow_missing: str | Iterable[str] = (),
    verify: bool = True,
    max_scratch_bytes: int = MAX_SCRATCH_BYTES,
    **dmp_arguments: Any,
) -> DistributedModelParallel:
    """Shard a model with TorchRec, and fill each shard in place.

    Each table gets its rows from `checkpoint`, or else the values of its `init_fn` under
    `Key(seed, table name)` with all that deferred code or `load` has written over them, whatever
    the plan. Tables that share a name have their collection's path before it. The dense parts go
    through `materialize`, whose errors pass through, and those with values take the first rank's.
    Every rank must call this, and all raise if a table is refused on any.

    Args:
        module: A model whose tables are on the meta device, as after `defer`.
        seed: The same on every rank.
        init: For the dense parts, as in `materialize`.
        rules: For the dense parts, as in `materialize`.
        checkpoint: Saved values for the tables and the dense parts, as in `materialize`. A rank
            reads only its shards.
        key_map: Renames the checkpoint's keys, as in `materialize`.
        allow_missing: Patterns for tensors that the checkpoint may lack. Such a table may also
            have grown: it keeps the saved rows, and `init_fn` gives the rest.
        verify: Whether saved weights must match their checksums, as in `materialize`.
        max_scratch_bytes: The memory limit for steps that need whole tensors, such as QR.
        **dmp_arguments: Passed to `DistributedModelParallel`: `plan`, `sharders`, `env`, `device`
            and the rest. `init_parameters` has no effect.

    Returns:
        `DistributedModelParallel(module, **dmp_arguments)`, with every tensor filled.

    Raises:
        ConfigError: If `module` is already sharded; a table has values, is quantised, is tied or
            uses `legacy_trunc_normal_`; or the plan has an unknown path or table, or a kernel
            whose rows cannot be filled in advance, or that would look up wrong rows.
        CheckpointError: If the checkpoint cannot be read, or does not fit the model or the plan.
        RecordingError: If the ranks disagree on the seed or a table, a write to a table was not
            recorded, or an `init_fn` cannot be replayed or needs over `max_scratch_bytes`.
        UninitializedError: If an `init_fn` or the plan leaves elements with no values.
        TypeError: If an argument is unknown, or has the wrong type.
        ValueError: If `device` is meta, or `key_map` or `allow_missing` has no `checkpoint`.
        RuntimeError: If there is no process group yet.

    Examples:
        On every rank, after `init_process_group`:

        >>> from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
        >>> table = EmbeddingBagConfig(100, 8, "users", feature_names=["user"])
        >>> module = shardinit.defer(EmbeddingBagCollection, [table])
        >>> model = shardinit.integrations.torchrec.distribute(module, seed=0)
        >>> shardinit.audit(model)
        []
    """
    group = _process_group(dmp_arguments.get("env"))
    ranks = Ranks(() if group is None else (group,)).on(dmp_arguments.get("device"))
    with ranks.fail_together():
        device = rank_device(_check_arguments(module, dmp_arguments), group)
        seed = Key(seed, "").seed
        tables = record_tables(module, max_scratch_bytes)
        sparse = choose_recipes(module, tables, rules, checkpoint, key_map, allow_missing, verify)
        for table, recipe in sparse.tables.items():
            check_scratch(f"Table {table.draw_name!r}", recipe, max_scratch_bytes)
        if dmp_arguments.get("plan") is not None:
            _check_paths(dmp_arguments["plan"], module)
            _check_plan(dmp_arguments["plan"], tables)
            check_boundaries(dmp_arguments["plan"], sparse.id_maps)
            if device.type == "cpu":
                check_dense_sequences(dmp_arguments["plan"], tables)
    model: Any = None

    def shard() -> None:
        """Fill the dense parts, then let TorchRec allocate the tables' shards."""
        nonlocal model
        if device.type == "cpu" and dmp_arguments.get("plan") is None:
            sharders = dmp_arguments.get("sharders")
            dmp_arguments["plan"] = plan_without_dense_sequences(module, tables, sharders, group)
        with dense_part(module, tables) as dense:
            sparse.written.update_readers(dense)
            materialize(
                dense,
                seed=seed,
                device=device,
                init=init,
                rules=rules,
                verify=verify,
                max_scratch_bytes=max_scratch_bytes,
                process_group=group,
                **sparse.dense_options,
            )
            # TorchRec's DDP sends no buffers. A user's wrapper may keep parts apart on purpose.
            if dmp_arguments.get("data_parallel_wrapper") is None:
                take_first_replica_(unsharded_replicas(dense, ranks), ranks)
        for owner, name, value in sparse.attributes:
            set_attribute_(owner, name, value)
        postponed = {"device": device, "init_parameters": False, "init_data_parallel": False}
        with skipping_fills({table.collection for table in tables}):
            model = DistributedModelParallel(module, **dmp_arguments | postponed)

    @contextlib.contextmanager
    def place(recipes: Mapping[str, Recipe]) -> Iterator[list[ReplayJob]]:
        _check_plan(model.plan, tables)  # TorchRec's planner may have made it just now
        check_boundaries(model.plan, sparse.id_maps)
        pieces = {table.label: held for table, held in _pieces_of(tables, model.module, device)}
        _check_nothing_left(model.module)
        pieces |= id_map_pieces(model.module, sparse.id_maps)
        yield [ReplayJob(n, r, pieces[n], seed, max_scratch_bytes) for n, r in recipes.items()]
        sort_id_maps(model.module, sparse.id_maps)

    spread = Spread(Ranks.global_rank()) if group is None else Spread.over(group)
    fill(
        sparse.by_name(),
        place,
        ranks,
        seed=seed,
        spread_of=lambda _: spread,
        once_agreed=shard,
        verify=verify,
    )
    watch_cached_tables(model.module)
    _guard_bare_shards(model.module)
    if dmp_arguments.get("init_data_parallel", True):
        model.init_data_parallel()
    return model


def _process_group(env: Any) -> dist.ProcessGroup | None:
    if env is None and not dist.is_initialized():
        raise RuntimeError("distribute needs a process group. Call init_process_group first.")
    group: dist.ProcessGroup | None = dist.group.WORLD if env is None else env.process_group
    return group


def _check_arguments(module: nn.Module, dmp_arguments: dict[str, Any]) -> torch.device:
    """Return the device that the model will be on."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, not {type(module).__name__}.")
    if any(isinstance(child, ShardedModule) for _, child in all_modules(module)):
        raise ConfigError("module is already sharded. Pass the model as it was built.")
    inspect.signature(DistributedModelParallel).bind(module, **dmp_arguments)
    return check_device(dmp_arguments.get("device")) or torch.device("cpu")


def _check_paths(plan: Any, module: nn.Module) -> None:
    """Raise for a wrong path. TorchRec would ignore it, and keep whole tables on every rank."""
    if not isinstance(plan, ShardingPlan):
        raise TypeError(
            f"plan must be a ShardingPlan({{path: module's plan}}), not {type(plan).__name__}."
        )
    paths = dict(module.named_modules(remove_duplicate=False))
    if unknown := [path for path in plan.plan if path not in paths]:
        known = [path for path, child in paths.items() if isinstance(child, COLLECTIONS)]
        raise ConfigError(
            f"The plan is for {unknown}, but the model has no such module. Its collections are "
            f"at {known}."
        )


def _check_plan(plan: Any, tables: list[Table]) -> None:
    names = {table.name for table in tables}
    for path, shardings in plan.plan.items():
        for name, sharding in shardings.items():
            if name not in names:
                raise ConfigError(
                    f"The plan shards {join(path, name)}, which has no init_fn: it is not a table "
                    "of an EmbeddingBagCollection or an EmbeddingCollection in this model."
                )
            if sharding.compute_kernel not in _KERNELS_IN_MEMORY:
                raise ConfigError(
                    f"Table {name!r} uses the {sharding.compute_kernel} kernel, whose rows cannot "
                    "be filled in advance. Plan it with a fused or dense kernel."
                )


def _pieces_of(
    tables: list[Table], sharded_module: nn.Module, device: torch.device
) -> Iterator[tuple[Table, tuple[Piece, ...]]]:
    """Yield each table with this rank's pieces. An unsharded table is allocated whole."""
    present = {module for _, module in all_modules(sharded_module)}
    by_name: dict[str, list[ShardedTable]] = {}
    for sharded in sharded_tables(sharded_module):
        by_name.setdefault(sharded.name, []).append(sharded)
    for table in tables:
        is_unique = table.draw_name == table.name  # then a sharder may have moved it, too
        weights = {
            sharded.collection: sharded.weight
            for sharded in by_name.get(table.name, ())
            if is_unique or sharded.path in table.paths
        }
        if weights:
            yield table, tuple(p for weight in weights.values() for p in layout_of(weight).pieces)
        elif table.holder in present and isinstance(table.holder, nn.Embedding | nn.EmbeddingBag):
            values = allocate(table.recipe.shape, table.recipe.dtype, device)
            table.holder.weight = nn.Parameter(values, table.holder.weight.requires_grad)
            forget(table.collection.modules())
            yield table, layout_of(values).pieces
        else:
            raise UninitializedError(
                f"Table {table.draw_name!r} is not in the state_dict of a sharded collection, so "
                "it cannot be filled. Use TorchRec's sharders of collections, not that of towers, "
                "on real ranks."
            )


def _check_nothing_left(sharded_module: nn.Module) -> None:
    tensors = (*sharded_module.named_parameters(), *sharded_module.named_buffers())
    if left := [name for name, tensor in tensors if tensor.is_meta]:
        raise UninitializedError(
            f"The plan leaves {', '.join(left)} on the meta device. Pass a sharder for their "
            "module, or build it on a real device."
        )


def _guard_bare_shards(sharded_module: nn.Module) -> None:
    """Refuse row writes to the parameter of a split table, which has no offsets."""
    for table in sharded_tables(sharded_module):
        if table.parameter is not None and table.parameter.shape != table.weight.shape:
            before_row_writes(table.parameter, functools.partial(_refuse_bare_shard, table.name))


def _refuse_bare_shard(name: str) -> None:
    raise ValueError(
        f"This parameter is one rank's shard of table {name!r}, and does not know its rows. To "
        "write rows, pass the table's entry in model.state_dict(). To fill the table, give its "
        "config an init_fn."
    )
