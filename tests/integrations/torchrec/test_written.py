"""What set-up code and `load` write into a table is there after sharding."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torchrec import DataType
from torchrec.distributed.sharding_plan import row_wise

import shardinit
from shardinit import ConfigError, RecordingError, fingerprint
from shardinit.integrations.torchrec import distribute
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
from tests.integrations.torchrec.test_distribute import _fused

VECTORS = torch.arange(ROWS * COLUMNS).view(ROWS, COLUMNS) / 7
TABLE = "embedding_bags.a.weight"
EDITS = {
    "none": lambda weight: None,
    "zeros": nn.init.zeros_,
    "a row": lambda weight: weight.data[0].zero_(),
    "rows by index": lambda weight: weight.data.index_fill_(0, torch.tensor([1, 9]), 3.0),
    "vectors": lambda weight: weight.data.copy_(VECTORS),
    "some vectors": lambda weight: weight.data[5:].copy_(VECTORS[5:]),
    "scaled": lambda weight: weight.data.mul_(4),
    "a row from another": lambda weight: weight.data[12].copy_(weight.data[0]),
}
BUILDS = {
    "bags": lambda: bags("a", device=None),
    "bags on meta": lambda: bags("a"),
    "sequences": lambda: sequences("a", device=None),
    "fused": lambda: _fused(None),
}


def weight_of(collection, name="a"):
    holders = getattr(collection, "embedding_bags", None) or collection.embeddings
    return holders[name].weight


def edited(build, edit):
    edit(weight_of(collection := build()))
    return collection


def by_rows(module, **options):
    return distribute(module, seed=SEED, plan=plan_for(module, {"a": row_wise()}), **options)


def _writes(kind):
    for name, edit in EDITS.items():
        edit(expected := drawn("a"))
        model = by_rows(shardinit.defer(edited, BUILDS[kind], edit))
        assert torch.equal(look_up(model, "a")["a"], expected), name

    def table(edit):
        return look_up(by_rows(shardinit.defer(edited, BUILDS[kind], edit)), "a")["a"]

    redrawn = table(lambda weight: nn.init.uniform_(weight, 5, 6))
    assert 5 <= redrawn.min() < 5.1 < 5.9 < redrawn.max() <= 6
    module = shardinit.defer(BUILDS[kind])
    EDITS["a row"](weight_of(module))
    assert torch.equal(look_up(by_rows(module), "a")["a"], table(EDITS["a row"]))


@pytest.mark.parametrize("kind", BUILDS)
def test_a_constructors_writes_go_on_top_of_the_init_fn(on_ranks, kind):
    on_ranks(_writes, kind)


def _copies():
    def build():
        model = Recommender(bags("a", "b", "c", device=None))
        weight_of(model.sparse, "b").data.copy_(weight_of(model.sparse))
        model.head.weight.data.copy_(weight_of(model.sparse, "c")[3:4])
        model.teacher = copy.deepcopy(bags("d", device=None))
        model.student = copy.deepcopy(model.teacher)
        return model

    module = distribute(shardinit.defer(build), seed=SEED).module
    tables = look_up(module.sparse, "abc")
    for name, source in zip("abc", "aac", strict=True):
        assert torch.equal(tables[name], drawn(source))
    assert torch.equal(module.head.weight, drawn("c")[3:4])
    for twin in (module.teacher, module.student):
        assert torch.equal(look_up(twin, "d")["d"], drawn("teacher.d"))

    for change in (lambda m: m.bfloat16(), lambda m: shardinit.prefix(m, "p"), copy.deepcopy):
        model = by_rows(change(shardinit.defer(BUILDS["bags"])))
        assert torch.equal(look_up(model, "a")["a"], drawn("a"))


def test_what_is_copied_from_a_table_equals_it(on_ranks):
    on_ranks(_copies)


def _seeded():
    def table(seed, build):
        module = shardinit.defer(lambda: (torch.manual_seed(seed), build())[1])
        return look_up(by_rows(module), "a")["a"]

    for build in (BUILDS["bags"], BUILDS["bags on meta"]):
        first = table(1, build)
        assert 0.012 < first.std() < 0.013
        assert torch.equal(first, table(1 + dist.get_rank(), build))
        assert not torch.equal(first, table(2, build))


def test_a_table_follows_the_first_ranks_seed_in_set_up_code(on_ranks):
    on_ranks(_seeded)


def _refused():
    for build in (bags, sequences):
        with pytest.raises(RecordingError, match=r"lose a write.*inside shardinit\.defer"):
            by_rows(edited(lambda build=build: build("a"), nn.init.zeros_))
    twice = sequences("a", init_fn=lambda weight: nn.init.ones_(nn.init.zeros_(weight)))
    assert look_up(by_rows(twice), "a")["a"].eq(1).all()

    module = shardinit.defer(bags, "a", "b")
    module.embedding_bags["b"].weight = weight_of(module)
    with pytest.raises(ConfigError, match="Table 'a' is tied to table 'b'"):
        distribute(module, seed=SEED)

    module = shardinit.defer(bags, "a")
    module.embedding_bags["a"] = shardinit.defer(nn.EmbeddingBag, 3, COLUMNS)
    with pytest.raises(ConfigError, match="Make them equal"):
        distribute(module, seed=SEED)


def test_a_write_that_cannot_hold_is_refused(on_ranks):
    on_ranks(_refused)


def _dtypes(paths, values):
    def assert_holds(model, expected):
        table = model.state_dict()[TABLE]
        assert fingerprint(table) == fingerprint(expected.to(table.dtype))

    types = {"BF16": torch.bfloat16, "FP16": torch.float16, "FP32": torch.float32}
    for name, dtype in types.items():

        def deferred(name=name):
            return shardinit.defer(bags, "a", device=None, data_type=DataType[name])

        for saved_as, path in paths.items():
            expected = values.to(saved_as).to(dtype)
            assert_holds(by_rows(deferred(), checkpoint=path), expected)
            assert_holds(by_rows(shardinit.load(deferred(), path)), expected)
            on_meta = bags("a", data_type=DataType[name])
            assert_holds(by_rows(shardinit.load(on_meta, path)), expected)

    for edit in EDITS.values():
        module = shardinit.defer(bags, "a", device=None, data_type=DataType.BF16)
        shardinit.load(module, paths[torch.bfloat16])
        shardinit.defer(lambda m, edit=edit: edit(weight_of(m)), module)
        edit(expected := values.bfloat16())
        assert_holds(by_rows(module), expected)
        module = shardinit.defer(edited, lambda: bags("a", data_type=DataType.BF16), edit)
        edit(expected := drawn("a", DataType.BF16).bfloat16())
        assert_holds(by_rows(module), expected)


def test_a_table_of_any_dtype_gets_the_saved_bits(on_ranks, tmp_path):
    values = torch.tensor([1e-9, 1e-6, 1e5, 1.001]).repeat(ROWS, COLUMNS // 4)
    paths = {d: tmp_path / f"{d}.safetensors" for d in (torch.bfloat16, torch.half, torch.float)}
    for dtype, path in paths.items():
        save_file({TABLE: values.to(dtype)}, path)
    on_ranks(_dtypes, paths, values)


def _live_dense_parts(path):
    def build(seed):
        torch.manual_seed(seed)
        model = Recommender(bags("a", device=META))
        model.register_buffer("features", torch.randn(5), persistent=False)
        return model

    for options in ({}, {"init_data_parallel": False}):
        module = distribute(build(dist.get_rank()), seed=SEED, **options).module
        assert torch.equal(module.features, build(0).features)
        assert torch.equal(module.head.weight, build(0).head.weight)

    module = build(dist.get_rank())
    weight = module.head.weight
    model = distribute(module, seed=SEED, checkpoint=path, rules={"head.bias": "ones_"})
    assert module.head.weight is weight
    assert torch.equal(weight, VECTORS[:1])
    assert module.head.bias.item() == 1
    assert torch.equal(look_up(model.module.sparse, "a")["a"], VECTORS)
    with pytest.raises(shardinit.CheckpointError, match=r"head\.bias"):
        distribute(build(0), seed=SEED, checkpoint=path)


def test_dense_parts_with_values_are_loaded_or_take_the_first_ranks(on_ranks, tmp_path):
    tensors = {f"sparse.{TABLE}": VECTORS, "head.weight": VECTORS[:1].clone()}
    save_file(tensors, path := tmp_path / "model.safetensors")
    on_ranks(_live_dense_parts, path)


@pytest.mark.parametrize("data_type", [DataType.FP32, DataType.BF16])
def test_materialize_still_draws_a_table_by_its_path(data_type):
    module = shardinit.defer(bags, "a", device=None, data_type=data_type)
    module = pickle.loads(pickle.dumps(module))
    shardinit.materialize(module, seed=SEED)
    eager = weight_of(bags("a", device=torch.device("cpu"), data_type=data_type)).detach()
    shardinit.init.trunc_normal_(eager, std=0.0125, key=shardinit.Key(SEED, TABLE))
    assert fingerprint(weight_of(module)) == fingerprint(eager)
