"""The names of TorchRec that we patch, or use although they are private.

This file does not import TorchRec.
"""

from shardinit.internals import Table, Target

TABLE = Table("torchrec", known="1.8")

# Patched while recording: after each of these, a collection's tables have TorchRec's own values.
FIRST_FILLS = [
    TABLE.add(path, "It gives tables their first values.")
    for path in (
        "modules.embedding_modules:EmbeddingBagCollection.reset_parameters",  # ends its `__init__`
        "modules.embedding_modules:EmbeddingCollection.__init__",
        "modules.embedding_modules:EmbeddingCollection.reset_parameters",
        "modules.fused_embedding_modules:FusedEmbeddingBagCollection.__init__",
        "modules.fused_embedding_modules:FusedEmbeddingCollection.__init__",
    )
]

# Patched during `distribute`.
SHARD_FILLS = [
    TABLE.add(path, "It would fill each shard with values that depend on the plan.")
    for path in (
        "distributed.batched_embedding_kernel:BaseBatchedEmbedding.init_parameters",
        "distributed.batched_embedding_kernel:BaseBatchedEmbeddingBag.init_parameters",
        "distributed.embedding:ShardedEmbeddingCollection.reset_parameters",
        "distributed.embeddingbag:ShardedEmbeddingBagCollection.reset_parameters",
    )
]

# Read or set, on other collections too.
DEVICE = TABLE.add(
    "modules.embedding_modules:EmbeddingBagCollection._device",
    "TorchRec copies a collection into its shards unless this is the meta device.",
    on_instances=True,
)
LOOKUPS = TABLE.add(
    "distributed.embedding_types:ShardedEmbeddingModule._lookups",
    "It holds a sharded collection's kernels.",
    on_instances=True,
)
SORTED_IDS = TABLE.add(
    "modules.mc_modules:MCHManagedCollisionModule._mch_sorted_raw_ids",
    "It says which rows have an id.",
    on_instances=True,
)
HASHED_IDS = TABLE.add(
    "modules.hash_mc_modules:HashZchManagedCollisionModule._hash_zch_identities",
    "It says which rows have an id.",
    on_instances=True,
)
BOUNDARIES = TABLE.add(
    "modules.mc_modules:MCHManagedCollisionModule._output_segments_tensor",
    "It holds the first row of each rank's shard.",
    on_instances=True,
)

# Read or set by `Checkpoints`.
IN_BACKWARD = "_in_backward_optimizers"  # torch's attribute for the optimisers on a parameter
FUSED_KERNEL = TABLE.add(
    "distributed.batched_embedding_kernel:EmbeddingFusedOptimizer._emb_module",
    "It has the step count and the learning rate in use.",
    on_instances=True,
)
WRAPPED_OPTIMIZER = TABLE.add(
    "optim.keyed:KeyedOptimizerWrapper._optimizer",
    "It is the optimiser inside, as in an OptimizerWrapper.",
    on_instances=True,
)


def _of_id_maps(name: str, reason: str) -> Target:
    path = f"modules.mc_modules:MCHManagedCollisionModule.{name}"
    return TABLE.add(path, reason, on_instances=True)


ROWS_OF_IDS = _of_id_maps("_mch_remapped_ids_mapping", "It holds the row of each id.")
ID_METADATA = _of_id_maps("_mch_metadata", "It holds what evictions know of each id.")
ITERATION = _of_id_maps("_current_iter", "It counts the batches.")
LAST_EVICTION = _of_id_maps("_last_eviction_iter", "It decides when ids are next admitted.")
HISTORY_IDS = _of_id_maps("_history_accumulator", "It holds the ids since the last eviction.")
HISTORY_METADATA = _of_id_maps("_history_metadata", "It says when those ids came.")
HISTORY_LENGTH = _of_id_maps("_current_history_buffer_offset", "It counts those ids.")
HISTORY_CAPACITY = _of_id_maps("_input_history_buffer_size", "It limits those ids.")
