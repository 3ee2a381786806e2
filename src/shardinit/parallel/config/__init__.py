"""The sharding config."""

from shardinit.parallel.config.shard_config import (
    ConfigLike,
    ShardConfig,
    as_config,
    expert_plan,
    job_of,
    located,
    rank_problems,
    refuse,
    settings,
)
