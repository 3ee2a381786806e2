"""What `distribute` does with initialisers, dense parts and TorchRec's wrappers."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import column_wise, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)

import shardinit
from shardinit import Key, create_init_fn, init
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
    every_row,
    look_up,
    plan_for,
)
from tests.support.memory import MiB, peak_growth

KEY = Key(SEED, "a")


def _with_padding_row(table):
    nn.init.normal_(table, std=0.1)
    table[7].zero_()


def _padded(table):
    init.normal_(table, std=0.1, key=KEY)[7].zero_()


# Each `init_fn`, with the same fill written for a whole table.
INIT_FNS = {
    "default": (None, partial(init.uniform_, a=-(ROWS**-0.5), b=ROWS**-0.5, key=KEY)),
    "fans": (nn.init.xavier_normal_, partial(init.xavier_normal_, key=KEY)),
    "partial": (partial(nn.init.uniform_, b=0.1), partial(init.uniform_, b=0.1, key=KEY)),
    "lambda": (
        lambda table: table.data.normal_(0, 1 / len(table)),
        partial(init.normal_, std=1 / ROWS, key=KEY),
    ),
    "chain": (
        lambda table: table.uniform_().mul_(2).clamp_(max=1),
        lambda table: init.uniform_(table, key=KEY).mul_(2).clamp_(max=1),
    ),
    "padding": (_with_padding_row, _padded),
    "whole": (nn.init.orthogonal_, partial(init.orthogonal_, key=KEY)),
    "sparse": (create_init_fn("sparse_,0.5"), partial(init.sparse_, sparsity=0.5, key=KEY)),
    "pretrained": (lambda table: table.copy_(drawn("b")), lambda table: table.copy_(drawn("b"))),
    "own key": (partial(init.normal_, key=Key(1, "x")), partial(init.normal_, key=Key(1, "x"))),
}


def _any_callable(name):
    init_fn, by_hand = INIT_FNS[name]
    by_hand(expected := torch.empty(ROWS, COLUMNS))
    for placement in (row_wise(), column_wise([1, 2, 1, 0])):
        module = bags("a", init_fn=init_fn)
        model = distribute(module, seed=SEED, plan=plan_for(module, {"a": placement}))
        assert torch.equal(look_up(model, "a")["a"], expected)


@pytest.mark.parametrize("name", INIT_FNS)
def test_a_table_gets_what_its_init_fn_gives_the_whole(on_ranks, name):
    on_ranks(_any_callable, name)


def _default_range():
    module = bags("a", init_fn=None, weight_init_min=2.0, weight_init_max=3.0)
    expected = init.uniform_(torch.empty(ROWS, COLUMNS), 2, 3, key=KEY)
    assert torch.equal(look_up(distribute(module, seed=SEED), "a")["a"], expected)


def test_the_default_range_is_the_configs(on_ranks):
    on_ranks(_default_range)


def _fills_skipped(build):
    calls = []

    def init_fn(table):
        calls.append(tuple(table.shape))
        return nn.init.constant_(table, 3.0)

    def shard(function, **options):
        module = build("a", init_fn=init_fn)
        calls.clear()
        return function(module, plan=plan_for(module, {"a": row_wise()}), **options)

    state = torch.get_rng_state()
    model = shard(distribute, seed=SEED)
    assert calls == [(ROWS, COLUMNS)]
    assert torch.equal(torch.get_rng_state(), state)  # TorchRec's first fill would draw from it

    calls.clear()
    model.module.reset_parameters()
    assert calls == [(4 if dist.get_rank() < 3 else 1, COLUMNS)]
    assert look_up(shard(DistributedModelParallel), "a")["a"].eq(3).all()
    assert not torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("build", [models.bags, models.sequences])
def test_torchrecs_fills_are_skipped_and_work_again_afterwards(on_ranks, build):
    on_ranks(_fills_skipped, build)


def _memory():
    module = bags("a", rows=2**17)
    plan = plan_for(module, {"a": row_wise()})
    with peak_growth() as growth:
        distribute(module, seed=SEED, plan=plan)
    assert growth.bytes <= 2**17 * COLUMNS * 4 / dist.get_world_size() + 16 * MiB


def test_a_rank_needs_only_its_shard(on_ranks):
    on_ranks(_memory)


def _dlrm(device=None):
    return DLRM(bags("a", "b", device=device), 4, [8, COLUMNS], [8, 1], dense_device=device)


def _dense_parts(build):
    torch.manual_seed(dist.get_rank())
    module, alone = build(), build()
    kept = dict(module.over_arch.named_parameters())
    plan = plan_for(
        module.sparse_arch.embedding_bag_collection,
        {"a": row_wise(), "b": table_wise(2)},
        "sparse_arch.embedding_bag_collection",
    )
    model = distribute(module, seed=SEED, plan=plan)

    tables = alone.sparse_arch.embedding_bag_collection.embedding_bags
    shardinit.materialize(alone, seed=SEED)
    for name, table in tables.items():
        table.weight.data.copy_(drawn(name))
    assert shardinit.fingerprint(model) == shardinit.fingerprint(alone)
    assert all(kept[name] is now for name, now in model.module.over_arch.named_parameters())
    inputs = torch.ones(ROWS, 4), every_row("ab")
    torch.testing.assert_close(model(*inputs), alone(*inputs))


def _deferred_dlrm(device=None):
    return shardinit.defer(_dlrm, device)


@pytest.mark.parametrize(
    "build", [_deferred_dlrm, partial(_deferred_dlrm, META), partial(_dlrm, META)]
)
def test_dense_parts_get_what_materialize_gives_them(on_ranks, build):
    on_ranks(_dense_parts, build)


class _Resetting(Recommender):
    def reset_parameters(self):
        self.sparse.reset_parameters()
        nn.init.constant_(self.head.bias, 5.0)


def _sources_of_dense_values():
    def head_of(module, **options):
        model = distribute(module, seed=SEED, **options)
        assert torch.equal(look_up(model.module.sparse, "a")["a"], drawn("a"))
        return model.module.head

    assert head_of(_Resetting(bags("a"), META)).bias.item() == 5
    assert head_of(Recommender(bags("a"), META), rules={"head.bias": "ones_"}).bias.item() == 1
    zeroed = head_of(
        Recommender(bags("a"), META), init=lambda m: [*map(init.zeros_, m.parameters())]
    )
    assert not zeroed.weight.any()
    torch.manual_seed(0)
    real = Recommender(bags("a"))
    before = real.head.weight.clone()
    assert torch.equal(head_of(real).weight, before)


def test_dense_values_come_from_reset_parameters_rules_init_or_stay(on_ranks):
    on_ranks(_sources_of_dense_values)


def _training(init_data_parallel):
    module = shardinit.defer(lambda: Recommender(bags("a", device=None)))
    _apply_optimizer_in_backward(torch.optim.SGD, module.sparse.parameters(), {"lr": 0.5})
    plan = plan_for(module.sparse, {"a": row_wise()}, "sparse")
    model = distribute(module, seed=SEED, plan=plan, init_data_parallel=init_data_parallel)
    if not init_data_parallel:
        assert model._dmp_wrapped_module is module
        model.init_data_parallel()
    head = model.module.head
    model(every_row("a")).sum().mul(dist.get_rank()).backward()  # the mean factor is 1.5
    torch.testing.assert_close(head.weight.grad[0], 1.5 * drawn("a").sum(0))
    expected = drawn("a") - 0.5 * 1.5 * head.weight
    torch.testing.assert_close(look_up(model.module.sparse, "a")["a"], expected)


@pytest.mark.parametrize("init_data_parallel", [True, False])
def test_the_model_trains_with_a_fused_optimiser(on_ranks, init_data_parallel):
    on_ranks(_training, init_data_parallel)


def _unplanned():
    for module in (bags("a", "b"), shardinit.defer(models.sequences, "a", "b", device=None)):
        model = distribute(module, seed=SEED, plan=ShardingPlan({}))
        for name, table in look_up(model, "ab").items():
            assert torch.equal(table, drawn(name))


def test_tables_that_the_plan_leaves_out_are_filled_whole(on_ranks):
    on_ranks(_unplanned)


def _position_weighted(device):
    tables = EmbeddingBagCollection([models.config("a")], is_weighted=True, device=device)
    weights = PositionWeightedModuleCollection({"a": 3}, device)
    return FeatureProcessedEmbeddingBagCollection(tables, weights)


def _fused(device):
    return FusedEmbeddingBagCollection(
        [models.config("a")], torch.optim.SGD, {"lr": 0.1}, device=device
    )


def _wrapped(build, deferred):
    module = shardinit.defer(build, None) if deferred else build(META)
    model = distribute(module, seed=SEED, plan=plan_for(module, {"a": table_wise(3)}))
    assert torch.equal(look_up(model, "a")["a"], drawn("a"))


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("build", [_position_weighted, _fused])
def test_torchrecs_other_collections_are_filled(on_ranks, build, deferred):
    on_ranks(_wrapped, build, deferred)


def _shared_collection():
    tables = bags("a")
    module = nn.ModuleList([Recommender(tables, META), Recommender(tables, META)])
    model = distribute(module, seed=SEED)
    for tower in model.module:
        assert torch.equal(look_up(tower.sparse, "a")["a"], drawn("a"))


def test_two_towers_may_share_a_collection(on_ranks):
    on_ranks(_shared_collection)


def _zch(kind, device, init_fn):
    configs = [models.config("a", kind, rows=16, init_fn=init_fn)]
    slots = mc_modules.MCHManagedCollisionModule(
        16, device, mc_modules.LFU_EvictionPolicy(), eviction_interval=2, input_hash_size=64
    )
    collisions = mc_modules.ManagedCollisionCollection({"a": slots}, configs)
    if kind is EmbeddingConfig:
        return ManagedCollisionEmbeddingCollection(models.collection(configs, device), collisions)
    return ManagedCollisionEmbeddingBagCollection(models.collection(configs, device), collisions)


def _evictions(kind, deferred):
    init_fn = create_init_fn("uniform_,1,2")
    if deferred:
        module = shardinit.defer(_zch, kind, torch.device("cpu"), init_fn)
    else:
        module = _zch(kind, META, init_fn)
    model = distribute(module, seed=SEED, plan=plan_for(module, {"a": row_wise()}))
    (table,) = (value for key, value in model.state_dict().items() if key.endswith("a.weight"))
    expected = init_fn(torch.empty(16, COLUMNS), key=KEY)
    assert shardinit.fingerprint(table) == shardinit.fingerprint(expected)

    (shard,) = table.local_shards()
    shard.tensor.zero_()
    for _ in range(4):
        model(every_row("a", 64))[0].wait()
    evicted = shard.tensor[shard.tensor.any(1)]
    assert len(evicted)
    assert ((evicted > 1) & (evicted < 2)).all()


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("kind", [EmbeddingBagConfig, EmbeddingConfig])
def test_zch_tables_are_filled_and_eviction_still_uses_init_fn(on_ranks, kind, deferred):
    on_ranks(_evictions, kind, deferred)
