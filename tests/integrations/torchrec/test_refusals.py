"""What `distribute` refuses."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import DataType, EmbeddingConfig
from torchrec.distributed.embeddingbag import EmbeddingBagSharder
from torchrec.distributed.sharding_plan import data_parallel, row_wise, table_wise

import shardinit
from shardinit import ConfigError, RecordingError, UninitializedError, create_init_fn, init
from shardinit.integrations.torchrec import distribute
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import META, ROWS, SEED, Recommender, bags, plan_for
from tests.support.ranks import fake_rank


def _legacy_string():
    os.environ["USE_INPLACE_TRUNC_NORMAL"] = "1"
    try:
        return bags("a", init_fn=create_init_fn(models.STRING))
    finally:
        del os.environ["USE_INPLACE_TRUNC_NORMAL"]


def _tied():
    module = Recommender(bags("a"), META)
    module.head.weight = module.sparse.embedding_bags["a"].weight
    return module


def _key_value_plan():
    return {"plan": plan_for(bags("a"), {"a": row_wise()}, "sparse", "key_value")}


def _on_rank_2(there, elsewhere):
    return there if dist.get_rank() == 2 else elsewhere


def _with(**options):
    return lambda: Recommender(bags("a", **options), META)


# The model, the arguments, and the error.
REFUSED = {
    "legacy": (_legacy_string, dict, ConfigError, "'a'.*USE_INPLACE_TRUNC_NORMAL"),
    "legacy in a lambda": (
        _with(init_fn=lambda table: init.legacy_trunc_normal_(table)),
        dict,
        RecordingError,
        "depend on the layout",
    ),
    "real table": (_with(device=torch.device("cpu")), dict, ConfigError, "already has values"),
    "quantised": (_with(data_type=DataType.INT8), dict, ConfigError, "data_type"),
    "out of place": (_with(init_fn=torch.randn_like), dict, UninitializedError, "in place"),
    "string": (_with(init_fn=models.STRING), dict, ConfigError, "create_init_fn"),
    "scratch": (
        _with(init_fn=nn.init.orthogonal_),
        lambda: {"max_scratch_bytes": 10},
        RecordingError,
        "'a'.*max_scratch_bytes",
    ),
    "tie": (_tied, dict, ConfigError, "head.weight is tied"),
    "key-value kernel": (_with(), _key_value_plan, ConfigError, "key_value"),
    "wrong path": (
        _with(),
        lambda: {"plan": plan_for(bags("a"), {"a": row_wise()}, "tables")},
        ConfigError,
        r"\['tables'\].*\['sparse'\]",
    ),
    "not a plan": (_with(), lambda: {"plan": {}}, TypeError, "ShardingPlan"),
    "init writes a table": (
        _with(),
        lambda: {"init": lambda model: init.ones_(model.sparse.embedding_bags["a"].weight)},
        AttributeError,
        "init_fn",
    ),
    "no seed": (_with(), lambda: {"seed": None}, TypeError, "seed"),
    "meta device": (_with(), lambda: {"device": META}, ValueError, "device"),
    "unknown argument": (_with(), lambda: {"plans": None}, TypeError, "plans"),
    "seeds differ": (_with(), lambda: {"seed": _on_rank_2(1, 0)}, RecordingError, "the seed"),
    "init_fns differ": (
        lambda: bags("a", init_fn=_on_rank_2(init.ones_, init.zeros_)),
        dict,
        RecordingError,
        "table 'a' .ranks 0 and 2",
    ),
    "bad on one rank": (
        lambda: bags("a", init_fn=_on_rank_2(init.legacy_trunc_normal_, None)),
        dict,
        ConfigError,
        "Raised on rank 2|'a' cannot",
    ),
}


def _refused(name):
    build, arguments, error, words = REFUSED[name]
    module = build()
    before = [(path, type(child)) for path, child in module.named_modules()]
    on_meta = [parameter.is_meta for parameter in module.parameters()]
    with pytest.raises(error, match=words):
        distribute(module, **{"seed": SEED} | arguments())
    assert [(path, type(child)) for path, child in module.named_modules()] == before
    assert [parameter.is_meta for parameter in module.parameters()] == on_meta


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_raises_on_every_rank_and_changes_nothing(on_ranks, name):
    on_ranks(_refused, name)


def _twice():
    module = Recommender(bags("a"), META)
    twin = copy.deepcopy(module)
    model = distribute(module, seed=SEED)
    for sharded in (module, model):
        with pytest.raises(ConfigError, match="already sharded"):
            distribute(sharded, seed=SEED + 1)
    assert shardinit.fingerprint(distribute(twin, seed=SEED + 1)) != shardinit.fingerprint(model)


def test_a_sharded_model_is_refused_and_another_seed_gives_other_values(on_ranks):
    on_ranks(_twice)


def _bare_embedding_bag():
    module = nn.ModuleDict({"bag": nn.EmbeddingBag(ROWS, 8, mode="sum", device=META)})
    with pytest.raises(ConfigError, match="has no init_fn"):
        distribute(module, seed=SEED, sharders=[EmbeddingBagSharder()])


def test_a_table_outside_a_collection_is_not_left_unfilled(on_ranks):
    on_ranks(_bare_embedding_bag)


def test_tables_that_cannot_be_reached_are_not_left_unfilled():
    with fake_rank(0, 2):  # TorchRec builds no state_dict on this group
        module = bags("a")
        with pytest.raises(UninitializedError, match="on real ranks"):
            distribute(module, seed=SEED, plan=plan_for(module, {"a": row_wise()}))


def test_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distribute(bags("a"), seed=SEED)


def _dense_sequences():
    def assert_right(module, **options):
        found = models.look_up(distribute(module, seed=SEED, **options), "ab")
        tables = {f: c.name for c in module.embedding_configs() for f in c.feature_names}
        assert all(torch.equal(found[name], models.drawn(tables[name])) for name in "ab")

    def shared_table():
        config = models.config("a", EmbeddingConfig)
        config.feature_names.append("b")
        return models.collection([config])

    for build in (lambda: models.sequences("a", "b"), shared_table):
        assert_right(build())
        names = [config.name for config in build().embedding_configs()]
        for placement in (data_parallel(), table_wise(1)):
            plan = plan_for(build(), dict.fromkeys(names, placement), kernel="dense")
            with pytest.raises(ConfigError, match=r"wrong rows.*compute_kernel='fused'"):
                distribute(build(), seed=SEED, plan=plan)
        assert_right(build(), plan=plan_for(build(), dict.fromkeys(names, table_wise(1))))
    module = models.sequences("a", "b")
    apart = {"a": table_wise(0), "b": table_wise(1)}
    assert_right(module, plan=plan_for(module, apart, kernel="dense"))


def test_the_cpus_dense_kernel_never_gets_several_sequence_features(on_ranks):
    on_ranks(_dense_sequences)


def _bare_shards():
    module = bags("a")
    model = distribute(module, seed=SEED, plan=plan_for(module, {"a": row_wise()}))
    rows, values = torch.tensor([0]), torch.ones(1, models.COLUMNS)
    with pytest.raises(ValueError, match=r"shard of table 'a'.*state_dict"):
        shardinit.index_put_(next(model.parameters()), rows, values)
    with pytest.raises(ValueError, match=r"shard of table 'a'.*init_fn"):
        shardinit.materialize(model.module, rules={"embedding_bags": "ones_"})
    shardinit.index_put_(model.state_dict()["embedding_bags.a.weight"], rows, values)
    assert torch.equal(models.look_up(model, "a")["a"], models.drawn("a").index_fill(0, rows, 1))


def test_a_bare_shard_is_not_taken_for_a_whole_table(on_ranks):
    on_ranks(_bare_shards)
