"""The undocumented names of DeepSpeed that we use. We patch none."""

from shardinit.internals import Table

TABLE = Table("deepspeed", known="0.20")
_INIT = "runtime.zero.partition_parameters:Init"

IS_PARTITIONED = TABLE.add(
    "runtime.zero.utils:is_zero_param", "It tells a partitioned parameter from a whole one."
)
DTYPE = TABLE.add(f"{_INIT}.dtype", "It is the dtype that the config trains in.", on_instances=True)
COMPUTE_DEVICE = TABLE.add(
    f"{_INIT}.local_device", "It is where parameters are partitioned.", on_instances=True
)
STORAGE_DEVICE = TABLE.add(
    f"{_INIT}.remote_device", "It is where partitions are kept.", on_instances=True
)
