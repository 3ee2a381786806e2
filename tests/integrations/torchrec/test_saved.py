"""Tables from saved vectors, tables that have grown, and tables that share a name."""

import logging
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig
from torchrec.distributed.sharding_plan import column_wise, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan

import shardinit
from shardinit import CheckpointError, fingerprint
from shardinit.integrations.torchrec import distribute
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import (
    COLUMNS,
    META,
    ROWS,
    SEED,
    Recommender,
    bags,
    drawn,
    look_up,
    plan_for,
    sequences,
)
from tests.integrations.torchrec.test_distribute import _fused, _position_weighted
from tests.integrations.torchrec.test_plans import PLANS, POOLED, SEQUENCES
from tests.support.memory import MiB, peak_growth

TABLE = "sparse.embedding_bags.a.weight"
OLD_ROWS = 6  # ends inside the second of four shards


def vectors(rows=ROWS, seed=0):
    return torch.randn(rows, COLUMNS, generator=torch.Generator().manual_seed(seed))


def head():
    return {"head.weight": vectors(1, 9), "head.bias": torch.tensor([4.0])}


def grown(name):
    return torch.cat([vectors()[:OLD_ROWS], drawn(name)[OLD_ROWS:]])


@pytest.fixture
def saved(tmp_path):
    def saved(tensors, name="model"):
        save_file(tensors, path := tmp_path / f"{name}.safetensors")
        return path

    return saved


def _three_tables(path, kind, placement, kernel):
    """Each has the name `a`, in a collection of its own."""
    parts = ("loaded", "grown", "new")
    module = nn.ModuleDict({part: bags("a", kind=kind) for part in parts})
    plans = {p: plan_for(module[p], {"a": PLANS[placement]()}, p, kernel).plan[p] for p in parts}
    model = distribute(
        module, seed=SEED, plan=ShardingPlan(plans), checkpoint=path, allow_missing=parts[1:]
    )
    expected = {"loaded": vectors(seed=1), "grown": grown("grown.a"), "new": drawn("new.a")}
    for part, values in expected.items():
        unsharded = bags("a", kind=kind, device=torch.device("cpu"))
        next(unsharded.parameters()).data.copy_(values)
        assert torch.equal(look_up(model.module[part], "a")["a"], look_up(unsharded, "a")["a"])


@pytest.mark.parametrize(
    ("kind", "placement", "kernel"),
    [(EmbeddingBagConfig, *p) for p in POOLED] + [(EmbeddingConfig, *p) for p in SEQUENCES],
)
def test_loaded_grown_and_same_named_tables_under_each_plan(
    on_ranks, saved, kind, placement, kernel
):
    part = "embedding_bags" if kind is EmbeddingBagConfig else "embeddings"
    tensors = {
        f"loaded.{part}.a.weight": vectors(seed=1),
        f"grown.{part}.a.weight": grown("")[:OLD_ROWS],
    }
    on_ranks(_three_tables, saved(tensors), kind, placement, kernel)


def _din():
    for plan in (None, ShardingPlan({})):
        build = lambda: nn.ModuleDict({"bags": bags("a", "b"), "rows": sequences("a")})  # noqa: E731
        module = distribute(shardinit.defer(build), seed=SEED, plan=plan).module
        found = look_up(module["bags"], "ab")
        assert torch.equal(found["a"], drawn("bags.a"))
        assert torch.equal(found["b"], drawn("b"))
        assert torch.equal(look_up(module["rows"], "a")["a"], drawn("rows.a"))


def test_only_tables_that_share_a_name_are_drawn_by_their_paths(on_ranks):
    on_ranks(_din)


def _recommender(deferred=True):
    if deferred:
        return shardinit.defer(lambda: Recommender(bags("a", device=None)))
    return Recommender(bags("a"), META)


def _distributed(module, **options):
    plan = plan_for(module.sparse, {"a": row_wise()}, "sparse")
    model = distribute(module, seed=SEED, plan=plan, **options)
    return look_up(model.module.sparse, "a")["a"], model.module.head


def _with_dense_parts(whole, only_table, only_head):
    fresh = _distributed(_recommender())[1]
    for deferred in (True, False):
        table, layer = _distributed(_recommender(deferred), checkpoint=whole)
        assert torch.equal(table, vectors())
        assert torch.equal(layer.weight, head()["head.weight"])

    options = {"key_map": {"vectors": TABLE}, "allow_missing": iter(["head"])}
    table, layer = _distributed(_recommender(), checkpoint=only_table, **options)
    assert torch.equal(table, vectors())
    assert torch.equal(layer.weight, fresh.weight)

    options = {"key_map": {"vectors": TABLE}, "rules": {"head": "ones_"}}
    assert _distributed(_recommender(), checkpoint=only_table, **options)[1].weight.eq(1).all()

    table, layer = _distributed(_recommender(), checkpoint=only_head, allow_missing="sparse")
    assert torch.equal(table, drawn("a"))
    assert layer.bias.item() == 4


def test_a_checkpoint_may_hold_the_tables_the_dense_parts_or_both(on_ranks, saved):
    paths = saved({TABLE: vectors(), **head()}), saved({"vectors": vectors()}, "table")
    on_ranks(_with_dense_parts, *paths, saved(head(), "head"))


def _loaded_before(whole, old):
    for deferred in (True, False):
        table, layer = _distributed(shardinit.load(_recommender(deferred), whole))
        assert torch.equal(table, vectors())
        assert layer.bias.item() == 4

    def edit(module):
        weight = module.sparse.embedding_bags["a"].weight.data
        weight[:OLD_ROWS] = safetensors.torch.load_file(whole)[TABLE][:OLD_ROWS]
        weight[0] = 0

    shardinit.defer(edit, module := _recommender())
    assert torch.equal(_distributed(module)[0], grown("a").index_fill(0, torch.tensor(0), 0))

    module = shardinit.load(_recommender(), whole)  # a later checkpoint goes on top
    table, _ = _distributed(module, checkpoint=old, allow_missing=["sparse", "head"])
    assert torch.equal(table, torch.cat([vectors(OLD_ROWS, 2), vectors()[OLD_ROWS:]]))


def test_an_earlier_load_and_the_edits_after_it_are_honoured(on_ranks, saved):
    whole = saved({TABLE: vectors(), **head()})
    on_ranks(_loaded_before, whole, saved({TABLE: vectors(OLD_ROWS, 2)}, "old"))


def _vectors_in_init_fn():
    def init_fn(table):
        table.data[:OLD_ROWS] = given
        shardinit.create_init_fn(models.STRING)(table.data[OLD_ROWS:])

    def table_of(module):
        return look_up(distribute(module, seed=SEED), "a")["a"]

    given = vectors(OLD_ROWS)
    deferred = shardinit.defer(bags, "a", init_fn=init_fn, device=None)
    assert torch.equal(table_of(deferred), table_of(bags("a", init_fn=init_fn)))


def test_an_init_fn_that_copies_vectors_is_no_load_and_draws_by_the_tables_name(on_ranks):
    on_ranks(_vectors_in_init_fn)


def _other_collections(path):
    for build, key_map in [(_fused, None), (_position_weighted, {"": "_embedding_bag_collection"})]:
        module = shardinit.defer(build, None)
        options = {"key_map": key_map, "allow_missing": "_feature_processors"}
        plan = plan_for(module, {"a": table_wise(3)})
        model = distribute(module, seed=SEED, plan=plan, checkpoint=path, **options)
        assert torch.equal(look_up(model, "a")["a"], vectors())


def test_torchrecs_other_collections_load(on_ranks, saved):
    on_ranks(_other_collections, saved({"embedding_bags.a.weight": vectors()}))


def _bf16(path):
    module = bags("a", data_type=DataType.BF16)
    model = distribute(module, seed=SEED, plan=plan_for(module, {"a": row_wise()}), checkpoint=path)
    table = model.state_dict()["embedding_bags.a.weight"]
    assert fingerprint(table) == fingerprint((vectors() * 1e-6).bfloat16().to(table.dtype))


def test_a_bf16_table_is_not_rounded_to_fp16_on_the_way(on_ranks, saved):
    on_ranks(_bf16, saved({"embedding_bags.a.weight": (vectors() * 1e-6).bfloat16()}))


def _from_another_plan(folder):
    module = _recommender()
    plan = plan_for(module.sparse, {"a": column_wise([1, 2, 1, 0])}, "sparse")
    trained = distribute(module, seed=SEED + 1, plan=plan)
    dcp.save(trained.state_dict(), checkpoint_id=folder)
    model = distribute(_recommender(), seed=SEED, checkpoint=folder)
    assert fingerprint(model) == fingerprint(trained)

    late = distribute(_recommender(), seed=SEED)
    with pytest.raises(CheckpointError, match="Pass checkpoint= to distribute"):
        shardinit.materialize(late, checkpoint=folder)
    shardinit.load(late.module.head, folder, key_map={"head": "", "sparse": None})
    assert torch.equal(late.module.head.weight, trained.module.head.weight)


def test_a_sharded_models_own_checkpoint_loads_and_a_late_one_is_refused(on_ranks, tmp_path):
    on_ranks(_from_another_plan, tmp_path)


def _refused(path, words, options, error):
    module = _recommender()
    with pytest.raises(error, match=words):
        _distributed(module, checkpoint=path[dist.get_rank() % len(path)], **options)
    assert all(parameter.is_meta for parameter in module.parameters())
    assert torch.equal(_distributed(module)[0], drawn("a"))


@pytest.mark.parametrize(
    ("tensors", "words", "options"),
    [
        ({TABLE: vectors(OLD_ROWS)}, rf"\[6, 256\] there.*allow_missing='{TABLE}'", {}),
        ({TABLE: vectors(ROWS + 1)}, "can only gain rows", {"allow_missing": "sparse"}),
        ({TABLE: torch.ones(ROWS, 4)}, "can only gain rows", {"allow_missing": "sparse"}),
        ({TABLE: vectors().char()}, "int8 there", {}),
        ({TABLE: vectors(OLD_ROWS).char()}, "int8 there", {"allow_missing": "sparse"}),
        ({}, f"no values for 1 of the model's tensors: {TABLE}", {}),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(on_ranks, saved, tensors, words, options):
    on_ranks(_refused, [saved(tensors | head())], words, options, CheckpointError)


def test_ranks_must_read_the_same_table(on_ranks, saved):
    paths = [saved({TABLE: vectors(seed=seed)}, str(seed)) for seed in (0, 1)]
    on_ranks(_refused, paths, "differ", {"allow_missing": "head"}, CheckpointError)


def test_loading_options_need_a_checkpoint(on_ranks):
    on_ranks(_refused, [None], "Pass checkpoint=", {"allow_missing": "head"}, ValueError)


def _bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def _memory(path, rows):
    table_bytes = rows * COLUMNS * 4
    shares = {"row-wise": 1 / 4, "column-wise": 1 / 4, "grid": 1 / 4}
    shares |= {"table-wise": dist.get_rank() == 1, "table-row-wise": (dist.get_rank() > 1) / 2}
    for placement, share in shares.items():
        module = bags("a", rows=rows)
        plan = plan_for(module, {"a": PLANS[placement]()})
        before = _bytes_read()
        with peak_growth() as growth:
            model = distribute(module, seed=SEED, plan=plan, checkpoint=path, allow_missing="{*}")
        assert growth.bytes <= share * table_bytes + 64 * MiB, placement
        if "row" in placement or "table" in placement:
            assert _bytes_read() - before <= share * table_bytes + 4 * MiB, placement
        for shard in model.state_dict()["embedding_bags.a.weight"].local_shards():
            first = shard.metadata.shard_offsets[0]
            assert shard.tensor[0].eq(first).all()
        del model, module


def test_a_rank_needs_only_its_shard_of_a_saved_table(on_ranks, saved):
    rows = 2**17  # 128 MiB
    table = torch.arange(rows - 1000.0)[:, None].expand(-1, COLUMNS).contiguous()
    on_ranks(_memory, saved({"embedding_bags.a.weight": table}), rows)


def _opened_once(path):
    records, logger = [], logging.getLogger("shardinit")
    handler = logging.Handler()
    handler.emit = records.append
    logging.disable(logging.NOTSET)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    model = distribute(Recommender(bags("a"), META), seed=SEED, checkpoint=path)
    logger.removeHandler(handler)
    logging.disable(logging.ERROR)
    assert sum(record.getMessage().startswith("Opened") for record in records) == 1
    assert torch.equal(look_up(model.module.sparse, "a")["a"], vectors())
    assert torch.equal(model.module.head.weight, head()["head.weight"])


def test_tables_and_dense_parts_share_one_opening_of_the_checkpoint(on_ranks, saved):
    on_ranks(_opened_once, saved({TABLE: vectors(), **head()}))
