"""Apply FSDP2, HSDP and expert parallelism as a config says. Nothing here changes a value."""

from shardinit.parallel.clip import clip_grad_norm_
from shardinit.parallel.config import ShardConfig
from shardinit.parallel.sharding import shard

__all__ = ["ShardConfig", "clip_grad_norm_", "shard"]
