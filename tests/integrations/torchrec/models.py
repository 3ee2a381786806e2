"""Small recommenders, plans for them, and what their tables should hold."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import sharding_plan
from torchrec.distributed.types import ShardingPlan

from shardinit import Key, create_init_fn, init

SEED = 11
META = torch.device("meta")
ROWS, COLUMNS = 13, 256  # no world size divides the rows, and a grid needs two blocks of 128
STRING = "nn.init.trunc_normal_,mean=0.0,std=0.0125"


def config(name, kind=EmbeddingBagConfig, rows=ROWS, **options):
    options.setdefault("init_fn", create_init_fn(STRING))
    return kind(rows, COLUMNS, name, feature_names=[name], **options)


def collection(configs, device=META):
    pooled = isinstance(configs[0], EmbeddingBagConfig)
    return (EmbeddingBagCollection if pooled else EmbeddingCollection)(configs, device=device)


def bags(*names, device=META, **options):
    return collection([config(name, **options) for name in names], device)


def sequences(*names, device=META, **options):
    return bags(*names, device=device, kind=EmbeddingConfig, **options)


class Recommender(nn.Module):
    def __init__(self, sparse, device=None):
        super().__init__()
        self.sparse = sparse
        self.head = nn.Linear(COLUMNS, 1, device=device)

    def forward(self, features):
        return self.head(self.sparse(features).values().view(-1, COLUMNS))


def plan_for(module, placements, path="", kernel="fused"):
    """Two ranks make a host. TorchRec has only a dense kernel for data-parallel tables."""
    options = {"local_size": 2, "world_size": dist.get_world_size(), "device_type": "cpu"}
    plan = sharding_plan.construct_module_sharding_plan(module, placements, **options)
    for sharding in plan.values():
        sharding.compute_kernel = "dense" if sharding.sharding_type == "data_parallel" else kernel
    return ShardingPlan({path: plan})


def first_ranks(size):
    """A group for one `ShardingEnv`. Every rank calls this, and those outside it get None."""
    group = dist.new_group(range(size)) if size < 4 else dist.group.WORLD
    if dist.get_rank() < size:
        return group
    init_device_mesh("cpu", (size,))  # as the env does, or the ranks' later groups would not match
    return None


def every_row(names, rows=ROWS):
    """A batch that asks each table for each of its rows, alone."""
    values = torch.arange(rows).repeat(len(names))
    return KeyedJaggedTensor(list(names), values, lengths=torch.ones_like(values))


def look_up(module, names, rows=ROWS):
    """The whole tables, as their lookups give them."""
    with torch.no_grad():
        found = module(every_row(names, rows))
        found = found.wait() if hasattr(found, "wait") else found
    return {
        name: (found[name] if torch.is_tensor(found[name]) else found[name].values()).float()
        for name in names
    }


def drawn(name, data_type=DataType.FP32, rows=ROWS):
    """What `STRING` gives the whole table."""
    dtypes = {DataType.FP32: torch.float32, DataType.FP16: torch.float16}
    table = torch.empty(rows, COLUMNS, dtype=dtypes.get(data_type, torch.bfloat16))
    return init.trunc_normal_(table, std=0.0125, key=Key(SEED, name)).float()
