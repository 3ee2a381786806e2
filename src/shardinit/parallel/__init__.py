"""Shard a model with FSDP2, HSDP and expert parallelism, as a config says.

Call `shard(model, config)` on every rank. A *unit* is a module whose parameters FSDP2 gathers
together. The work has three parts:

- `config/` reads and checks the config.
- The files here run once. `sharding` is the outline: `selection` chooses the modules, `agreement`
  compares the ranks, `mesh` makes the meshes, and `experts` and `units` apply `fully_shard`.
- `runtime/` runs in every step.
"""

from shardinit.parallel.adapted import ADAPTER_FINDERS, AdaptedExperts
from shardinit.parallel.blocks import is_norm
from shardinit.parallel.config import TRANSLATORS, ConfigLike, ShardConfig, as_config
from shardinit.parallel.experts import EP_FORWARD_KEYWORDS
from shardinit.parallel.first_replica import (
    fsdp_units,
    replica_mesh,
    sharded_replicas,
    take_first_replica_,
    unsharded_replicas,
)
from shardinit.parallel.mesh import calling_ranks
from shardinit.parallel.owners import Slots
from shardinit.parallel.precision import FLOAT32_FINDERS, float32_names
from shardinit.parallel.quantised import check_can_be_cut, integer_names
from shardinit.parallel.runtime import IS_CACHE, clip_grad_norm_
from shardinit.parallel.selection import select
from shardinit.parallel.sharding import SHARDERS, prepare, shard, sharding_of
from shardinit.parallel.units import watch_units, wrap_units
