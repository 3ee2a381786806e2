"""Apply FSDP2, HSDP and expert parallelism as a config says. Keep replicas equal."""

from shardinit.parallel.adapted import ADAPTER_FINDERS, AdaptedExperts
from shardinit.parallel.blocks import is_norm
from shardinit.parallel.config import ConfigLike, ShardConfig, as_config
from shardinit.parallel.first_replica import (
    fsdp_units,
    replica_mesh,
    sharded_replicas,
    take_first_replica_,
    unsharded_replicas,
)
from shardinit.parallel.mesh import calling_ranks
from shardinit.parallel.precision import FLOAT32_FINDERS, float32_names
from shardinit.parallel.runtime.clip import clip_grad_norm_
from shardinit.parallel.runtime.recompute import IS_CACHE
from shardinit.parallel.selection import select
from shardinit.parallel.sharding import SHARDERS, prepare, shard
from shardinit.parallel.units import watch_units, wrap_units
