"""The names of TorchRec that we patch, or use although they are private.

This file does not import TorchRec.
"""

from shardinit.internals import Table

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
