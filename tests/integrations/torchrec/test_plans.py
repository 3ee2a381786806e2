"""Lookups through `DistributedModelParallel` on four gloo ranks, against unsharded tables."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed import sharding_plan as plans

import shardinit
from shardinit import Key, create_init_fn, init
from shardinit.integrations.torchrec import distribute
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import COLUMNS, ROWS, SEED, drawn, look_up, plan_for

PLANS = {
    "table-wise": partial(plans.table_wise, 1),
    "row-wise": plans.row_wise,
    "column-wise": partial(plans.column_wise, [0, 1, 2, 3]),
    "two columns on a rank": partial(plans.column_wise, [1, 2, 1, 0]),
    "table-row-wise": partial(plans.table_row_wise, 1),
    "grid": partial(plans.grid_shard, [0, 1]),
    "data-parallel": plans.data_parallel,
}
POOLED = [(plan, kernel) for plan in PLANS for kernel in ("fused", "dense")]
POOLED.remove(("data-parallel", "fused"))
SEQUENCES = [
    *((plan, "fused") for plan in list(PLANS)[:4]),
    ("table-wise", "dense"),
    ("data-parallel", "dense"),
]
# Two tables of one type share a kernel's buffer.
TYPES = {"users": DataType.FP32, "songs": DataType.FP32, "ads": DataType.FP16}


def _lookups(kind, placement, kernel, deferred):
    # On the CPU, TorchRec's dense kernel mixes up the sequences of tables that share it.
    names = list(TYPES)[1:] if (kind, kernel) == (EmbeddingConfig, "dense") else list(TYPES)
    configs = [models.config(name, kind, data_type=TYPES[name]) for name in names]
    torch.manual_seed(dist.get_rank())
    if deferred:
        module = shardinit.defer(models.collection, configs, device=None)
    else:
        module = models.collection(configs)
    plan = plan_for(module, {name: PLANS[placement]() for name in names}, kernel=kernel)
    model = distribute(module, seed=SEED, plan=plan)

    assert type(model) is DistributedModelParallel
    unsharded = models.collection(configs, torch.device("cpu"))
    for name, weight in unsharded.named_parameters():
        init.trunc_normal_(weight, std=0.0125, key=Key(SEED, name.split(".")[1]))
    found, expected = look_up(model, names), look_up(unsharded, names)
    assert all(torch.equal(found[name], expected[name]) for name in names)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(("placement", "kernel"), POOLED)
def test_pooled_lookups_equal_the_unsharded_tables(on_ranks, placement, kernel, deferred):
    on_ranks(_lookups, EmbeddingBagConfig, placement, kernel, deferred)


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize(("placement", "kernel"), SEQUENCES)
def test_sequence_lookups_equal_the_unsharded_tables(on_ranks, placement, kernel, deferred):
    on_ranks(_lookups, EmbeddingConfig, placement, kernel, deferred)


def _assert_drawn(model, names):
    for name, table in look_up(model, names).items():
        assert torch.equal(table, drawn(name)), name


def _every_plan_at_once(rows):
    names = {f"table{number}": placement() for number, placement in enumerate(PLANS.values())}
    module = models.bags(*names, rows=rows)
    model = distribute(module, seed=SEED, plan=plan_for(module, names))
    for name in names:
        table = model.state_dict()[f"embedding_bags.{name}.weight"]
        assert shardinit.fingerprint(table) == shardinit.fingerprint(drawn(name, rows=rows))
    if rows == ROWS:  # on the CPU, TorchRec cannot look up an empty shard
        _assert_drawn(model, names)


def test_one_collection_may_mix_plans(on_ranks):
    on_ranks(_every_plan_at_once, ROWS)


def test_ranks_may_hold_no_row(on_ranks):
    on_ranks(_every_plan_at_once, 2)


def _planned_by_torchrec():
    _assert_drawn(distribute(models.bags("a", "b"), seed=SEED), "ab")


def test_the_default_planner_needs_no_arguments(on_ranks):
    on_ranks(_planned_by_torchrec)


def _on_a_subgroup():
    group, _ = dist.new_subgroups(2)
    module = models.bags("a")
    env = ShardingEnv.from_process_group(group)
    plan = plan_for(module, {"a": plans.data_parallel()})
    seed = dist.get_rank() // 2  # ranks of other groups need not agree
    expected = init.trunc_normal_(torch.empty(ROWS, COLUMNS), std=0.0125, key=Key(seed, "a"))
    model = distribute(module, seed=seed, env=env, plan=plan)
    assert torch.equal(look_up(model, "a")["a"], expected)


def test_a_subgroup_may_hold_the_model(on_ranks):
    on_ranks(_on_a_subgroup)


def _as_dtensors(placement):
    env = ShardingEnv(4, dist.get_rank(), dist.group.WORLD, output_dtensor=True)
    module = models.bags("a")
    plan = plan_for(module, {"a": PLANS[placement]()})
    model = distribute(module, seed=SEED, plan=plan, env=env)
    table = model.state_dict()["embedding_bags.a.weight"]
    assert isinstance(table, DTensor)
    _assert_drawn(model, "a")
    _assert_rows_can_be_written(model, table)


@pytest.mark.parametrize("placement", ["table-wise", "row-wise", "two columns on a rank", "grid"])
def test_the_state_may_be_dtensors(on_ranks, placement):
    on_ranks(_as_dtensors, placement)


def _assert_rows_can_be_written(model, table):
    expected, rows = drawn("a"), torch.tensor([0, -1, 6])
    values = torch.arange(3.0 * COLUMNS).view(3, COLUMNS)
    with shardinit.forbid_syncs():
        shardinit.index_put_(table, rows, values)
        shardinit.init_rows_(table, rows[2:], create_init_fn(models.STRING), key=Key(SEED, "a"))
    expected[rows[:2]] = values[:2]
    assert torch.equal(look_up(model, "a")["a"], expected)


def _row_updates(placement):
    module = models.bags("a")
    model = distribute(module, seed=SEED, plan=plan_for(module, {"a": PLANS[placement]()}))
    _assert_rows_can_be_written(model, model.state_dict()["embedding_bags.a.weight"])


@pytest.mark.parametrize("placement", PLANS)
def test_row_updates_of_the_state_dict_reach_the_lookups(on_ranks, placement):
    on_ranks(_row_updates, placement)


def _bf16():
    for placement in ("row-wise", "data-parallel"):
        module = models.bags("a", data_type=DataType.BF16)
        model = distribute(module, seed=SEED, plan=plan_for(module, {"a": PLANS[placement]()}))
        table = model.state_dict()["embedding_bags.a.weight"]
        expected = drawn("a", DataType.BF16).to(table.dtype)
        assert shardinit.fingerprint(table) == shardinit.fingerprint(expected)


def test_a_bf16_table_holds_the_rounded_draw(on_ranks):
    on_ranks(_bf16)
