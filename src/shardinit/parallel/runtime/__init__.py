"""What runs in every training step of a sharded model. Nothing here reads a config.

`shard` installs these hooks and forward wrappers once:

- `unused_parameters` keeps gradients right when ranks use different parts of a model.
- `added_parameters` refuses parameters that were added after sharding.
- `replicas` averages the gradients of parameters that stay whole.
- `experts` and `dispatch` send tokens to the ranks that hold their experts.
- `recompute` is activation checkpointing.

The training loop calls `clip_grad_norm_` itself.
"""

from shardinit.parallel.runtime.added_parameters import (
    guard_added_parameters,
    refuse_added_parameters,
    unmanaged_slots,
)
from shardinit.parallel.runtime.clip import clip_grad_norm_
from shardinit.parallel.runtime.dispatch import can_dispatch
from shardinit.parallel.runtime.experts import COUNT_NAMES, LocalExperts, wrap_experts
from shardinit.parallel.runtime.forwards import Forward, Location, has_forward
from shardinit.parallel.runtime.recompute import IS_CACHE, recompute_
from shardinit.parallel.runtime.replicas import replicate, unshardable
from shardinit.parallel.runtime.unused_parameters import (
    allow_unused_parameters,
    is_watched,
    refuse_different_units,
    watch_foreign_units,
)
