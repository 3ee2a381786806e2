"""Keep an `EmbeddingCollection` off the CPU's dense kernel where that gives wrong rows.

The kernel looks up one feature rightly, and mixes up several. A rank has one such kernel for each
collection, sharding type and data type. TorchRec's planner chooses it for all small tables.
"""

from collections import defaultdict
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules.embedding_modules import EmbeddingCollectionInterface

from shardinit.errors import ConfigError
from shardinit.integrations.torchrec.tables import Table, planned_sharding
from shardinit.messages import listed
from shardinit.model import join


def plan_without_dense_sequences(
    module: nn.Module, tables: list[Table], sharders: Any, group: ProcessGroup | None
) -> Any:
    """TorchRec's plan with the fused kernel for tables at risk, or None if there is none."""
    constraints = {
        table.name: ParameterConstraints(compute_kernels=["fused"])
        for table in tables
        if sum(len(config.feature_names) for config in _sequences(table).values()) > 1
    }
    if not constraints or group is None:
        return None
    size = dist.get_world_size(group)
    topology = Topology(size, "cpu", local_world_size=get_local_size(size))
    planner = EmbeddingShardingPlanner(topology, constraints=constraints)
    sharders = get_default_sharders() if sharders is None else sharders
    return planner.collective_plan(module, sharders, group)


def check_dense_sequences(plan: Any, tables: list[Table]) -> None:
    """Raise if `plan` gives one dense kernel several features."""
    kernels: dict[object, list[tuple[str, str]]] = defaultdict(list)
    for table in tables:
        sharding = planned_sharding(plan, join(table.paths[0], table.name))
        config = _sequences(table).get(table.name)
        if config is not None and sharding is not None and sharding.compute_kernel == "dense":
            for rank in set(sharding.ranks or [0]):
                kernel = table.collection, sharding.sharding_type, config.data_type, rank
                kernels[kernel] += ((table.name, feature) for feature in config.feature_names)
    if mixed := sorted({name for each in kernels.values() if len(each) > 1 for name, _ in each}):
        raise ConfigError(
            "On the CPU, TorchRec's dense kernel gives wrong rows when it looks up several "
            f"features of an EmbeddingCollection, as it would for the tables {listed(mixed)}. "
            "Plan them table-wise or row-wise with compute_kernel='fused', or leave plan= out."
        )


def _sequences(table: Table) -> dict[str, Any]:
    """The configs of the table's collection by name, unless that collection is pooled."""
    if not isinstance(table.collection, EmbeddingCollectionInterface):
        return {}
    return {config.name: config for config in table.collection.embedding_configs()}
