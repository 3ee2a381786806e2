# torchrun --nproc-per-node 2 examples/zch_eviction.py
"""Give the evicted rows of a zero-collision-hash (ZCH) table their first values again.

When a new id takes over a row, TorchRec calls `init_fn` on that row with no key, so its values
follow the rank's generator. With `init_rows_` they follow only the seed and the row's number.
"""

import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

import shardinit
from shardinit.integrations.torchrec import create_threshold_filter, distribute

SEED, IDS, ROWS, COLUMNS = 0, 10_000, 64, 16
KEY = shardinit.Key(SEED, "users")  # the key under which distribute fills the table
INIT_FN = shardinit.create_init_fn("nn.init.trunc_normal_,mean=0.0,std=0.0125")


def sharded_table():
    meta = torch.device("meta")
    configs = [EmbeddingBagConfig(ROWS, COLUMNS, "users", feature_names=["user"], init_fn=INIT_FN)]
    policy = LFU_EvictionPolicy(create_threshold_filter("lambda x: (x > 1, 1)"))
    slots = MCHManagedCollisionModule(ROWS, meta, policy, eviction_interval=2, input_hash_size=IDS)
    module = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(configs, device=meta),
        ManagedCollisionCollection({"users": slots}, configs),
    )
    plan = construct_module_sharding_plan(
        module, {"users": row_wise(compute_kernel="fused")}, device_type="cpu"
    )
    return distribute(module, seed=SEED, plan=ShardingPlan({"": plan}))


def redraw_evicted_rows(zch, table, on_redraw):
    """TorchRec has no hook for evictions, so this wraps the method that handles them."""
    (shard,) = table.local_shards()
    evict = zch._evict

    def evict_and_redraw(evictions):
        evict(evictions)  # also resets the rows' optimiser state
        local_rows = evictions["users"]
        if local_rows is not None and len(local_rows):
            rows = local_rows + shard.metadata.shard_offsets[0]
            shardinit.init_rows_(table, rows, INIT_FN, key=KEY)
            on_redraw(local_rows)

    zch._evict = evict_and_redraw


def main():
    dist.init_process_group("gloo")
    model = sharded_table()
    table = model.state_dict()["_embedding_module.embedding_bags.users.weight"]
    weights = table.local_shards()[0].tensor  # the live weights, not a copy
    first_values = weights.clone()

    def count_fresh(local_rows):
        fresh = (weights[local_rows] == first_values[local_rows]).all(1).sum()
        print(f"rank {dist.get_rank()}: {fresh} of {len(local_rows)} evicted rows are as at first")

    redraw_evicted_rows(model.module, table, count_fresh)
    for step in range(4):
        # Every other step brings new ids, so often that they push the old ones out.
        ids = torch.arange(step // 2, IDS, 100).repeat(4 ** (step // 2))
        lookups, _ = model(KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids)))
        lookups.values().sum().backward()  # the fused optimiser moves the rows
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
