"""Read and check a sharding config. This needs no process group.

`as_config` makes a `ShardConfig` of whatever the user passed. To report a mistake that shows only
later, call `refuse([located(config, key, message)])`, which names the file and the line.

Another library's format is an entry in `TRANSLATORS`. Its schema can use the value types here.
"""

from shardinit.parallel.config.dialects import PATTERN_KEYS, TRANSLATORS, Dialect, Match, Modules
from shardinit.parallel.config.shard_config import (
    ConfigLike,
    ShardConfig,
    as_config,
    dialect_of,
    located,
    refuse,
    settings,
)
from shardinit.parallel.config.values import (
    Count,
    Dtype,
    Flag,
    Listed,
    PatternText,
    Size,
    SizeOrAuto,
    expected,
    is_given,
    is_true,
    lower_text,
    validation_problems,
)
from shardinit.parallel.config.yaml_files import Origin
