"""A plain tensor that names its windows gets those of the whole tensor, or is refused."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardinit
from shardinit import Key, RecordingError, UninitializedError
from tests.support.bits import same_bits
from tests.support.plain_shards import mark, windows_of
from tests.support.ranks import fake_rank

SHAPE = (8, 6)
# Each is a local shape, then the arguments of `mark`.
SPLITS = {
    "rows": ((4, 6), 0, (4,)),
    "one row": ((1, 6), 0, (3,)),
    "columns": ((8, 2), 1, (2,)),
    "two windows": ((4, 6), 0, (2, 6)),
    "all, swapped": ((8, 6), 0, (4, 0)),
    "all": ((8, 6), 0, (0, 4)),
    "padded": ((4, 6), 0, (5,), 3),
    "none": ((0, 6), 0, (8,)),
}
LOCAL = {
    "draw": torch.randn,
    "constant": lambda shape: torch.full(shape, 0.5),
    "cast": lambda shape: torch.rand(shape).bfloat16(),
    "in place": lambda shape: torch.empty(shape).uniform_(1, 2).log_().mul_(torch.tensor(3.0)),
    "two draws": lambda shape: torch.randn(shape) * torch.rand(shape) + torch.ones(shape),
    "truncated": lambda shape: nn.init.trunc_normal_(torch.empty(shape), std=0.02),
    "own key": lambda shape: shardinit.init.normal_(torch.empty(shape), key=Key(3, "own")),
}
WHOLE = {
    "draw": lambda: torch.randn(SHAPE),
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(SHAPE)),
    "joined": lambda: torch.cat([torch.randn(4, 6), torch.arange(24.0).view(4, 6)]),
}


def holding(make, *args):
    module = nn.Module()
    module.weight = nn.Parameter(make(*args))
    return module


def filled(module, **options):
    shardinit.materialize(module, seed=0, **options)
    return module.weight


def shard(make, split):
    shape, *where = SPLITS[split]
    module = shardinit.defer(holding, make, shape)
    mark(module.weight, SHAPE, *where)
    return module


def assert_windows(weight, whole):
    assert same_bits(weight, windows_of(whole, weight))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("make", LOCAL.values(), ids=LOCAL)
def test_values_recorded_on_the_local_shape_become_windows(make, split):
    assert_windows(filled(shard(make, split)), filled(shardinit.defer(holding, make, SHAPE)))


@pytest.mark.parametrize("starts", [(4,), (2, 6)])
@pytest.mark.parametrize("make", WHOLE.values(), ids=WHOLE)
def test_windows_cut_from_a_whole_tensor_stay_its_windows(make, starts):
    def build():
        whole = make()
        module = holding(torch.cat, [whole[at : at + 4 // len(starts)] for at in starts])
        mark(module.weight, SHAPE, 0, starts)
        return module

    assert_windows(filled(shardinit.defer(build)), filled(shardinit.defer(holding, make)))


def test_other_blocks_of_a_whole_draw_become_its_windows():
    module = shard(lambda shape: torch.randn(SHAPE)[4:].clone(), "two windows")
    assert_windows(filled(module), filled(shardinit.defer(holding, torch.randn, SHAPE)))


def test_two_shards_cut_from_one_local_draw_are_no_twins():
    module = shardinit.defer(
        lambda: nn.ParameterList(map(torch.clone, torch.randn(SHAPE).chunk(2)))
    )
    for weight in module:
        mark(weight, SHAPE, 0, (0,))
    with pytest.raises(RecordingError, match="in several ways, by 0, 1"):
        shardinit.materialize(module, seed=0)


def test_a_copy_of_a_shard_needs_its_windows():
    def build():
        return nn.ParameterList([weight := torch.randn(4, 6), weight.clone()])

    module = shardinit.defer(build)
    mark(module[0], SHAPE, 0, (4,))
    with pytest.raises(RecordingError, match="Give a copy the windows of its shard"):
        shardinit.materialize(module, seed=0)
    mark(module[1], SHAPE, 0, (4,))
    shardinit.materialize(module, seed=0)
    assert same_bits(*module)


def test_shards_in_one_flat_buffer_stay_there():
    def build(rows):
        halves = torch.empty(2, rows, 6).unbind()
        return nn.ParameterList(half.normal_() for half in halves)

    module, whole = shardinit.defer(build, 4), shardinit.defer(build, 8)
    for weight in module:
        mark(weight, SHAPE, 0, (4,))
    shardinit.materialize(module, seed=0)
    shardinit.materialize(whole, seed=0)
    assert module[1].data_ptr() == module[0].data_ptr() + module[0].nbytes
    for weight, expected in zip(module, whole, strict=True):
        assert_windows(weight, expected)


def test_local_rows_may_merge_the_leading_dims():
    module = shardinit.defer(holding, torch.randn, (6, 5))
    vars(module.weight).update(
        global_shape=(4, 6, 5),
        global_offsets=((2, 3, 0),),
        local_offsets=((0, 0),),
        local_sizes=((2, 3, 5),),
    )
    whole = filled(shardinit.defer(holding, torch.randn, (4, 6, 5)))
    assert same_bits(filled(module), whole[2:, 3:].reshape(6, 5))


@pytest.mark.parametrize(
    "make",
    [
        lambda shape: torch.eye(*shape),
        lambda shape: (values := torch.randn(shape)) / values.std(),
        lambda shape: (values := torch.ones(shape)) / values.sum(0, keepdim=True),
        lambda shape: torch.arange(24.0).view(shape),
        lambda shape: nn.init.orthogonal_(torch.empty(shape)),
        lambda shape: torch.randn(shape[::-1]).t().contiguous(),
        lambda shape: nn.Embedding(*shape, padding_idx=0).weight.data,
        lambda shape: torch.randn(shape, generator=torch.Generator().manual_seed(1)),
    ],
)
def test_what_depends_on_the_local_shape_is_refused_and_the_advice_works(make):
    module = shard(make, "rows")
    with pytest.raises(RecordingError, match=r"weight \(it is a shard.* local shape"):
        filled(module)

    def edit(model):
        nn.init.eye_(model.weight)

    shardinit.defer(edit, module)
    assert_windows(filled(module), torch.eye(*SHAPE))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    "initialise",
    [
        nn.init.trunc_normal_,
        shardinit.init.xavier_normal_,
        shardinit.init.orthogonal_,
        shardinit.init.eye_,
        lambda tensor: shardinit.init.sparse_(tensor, 0.25),
    ],
)
def test_a_constructor_may_initialise_a_shard_that_it_has_marked(initialise, split):
    def build(shape, *where):
        module = holding(torch.empty, shape)
        initialise(mark(module.weight, SHAPE, *where) if where else module.weight)
        return module

    whole = filled(shardinit.defer(build, SHAPE))
    assert_windows(filled(shardinit.defer(build, *SPLITS[split])), whole)


def _linear(shape):
    return nn.Linear(*shape[::-1]).weight.data


def _by(initialiser, **options):
    return lambda shape: initialiser(torch.empty(shape), **options)


@pytest.mark.parametrize("split", ["rows", "columns"])
@pytest.mark.parametrize(
    ("make", "keeps_its_fans"),
    [
        (_linear, "rows"),
        (lambda shape: _linear(shape).normal_(), "rows columns"),
        (_by(nn.init.kaiming_normal_), "rows"),
        (_by(nn.init.kaiming_uniform_, mode="fan_out"), "columns"),
        (_by(nn.init.xavier_uniform_), ""),
        (_by(shardinit.init.kaiming_normal_), "rows"),
        (_by(shardinit.init.xavier_normal_), ""),
    ],
)
def test_a_draw_that_is_scaled_by_other_fans_is_refused(make, keeps_its_fans, split):
    if split in keeps_its_fans:
        assert_windows(filled(shard(make, split)), filled(shardinit.defer(holding, make, SHAPE)))
    else:
        with pytest.raises(RecordingError, match="fans of its local shape"):
            filled(shard(make, split))


@pytest.mark.parametrize("copy", [torch.clone, torch.detach])
def test_a_slice_that_is_cut_after_defer_is_a_window(copy):
    module = shardinit.defer(nn.Linear, 6, 8)
    module.weight = mark(nn.Parameter(copy(module.weight[:, 2:4])), SHAPE, 1, (2,))
    assert_windows(filled(module), filled(shardinit.defer(nn.Linear, 6, 8)))


def test_sharding_a_plain_shard_again_is_refused():
    module = shard(torch.randn, "rows")
    with fake_rank(0, 2):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(RecordingError, match="local shape for the global one"):
            filled(module)


def test_an_unwritten_shard_is_refused():
    with pytest.raises(UninitializedError, match="weight"):
        filled(shard(torch.empty, "rows"))


@pytest.mark.parametrize("split", SPLITS)
def test_init_rules_and_edits_see_the_global_shape(split):
    def xavier(model):
        nn.init.xavier_uniform_(model.weight)

    rules = {"weight": nn.init.xavier_uniform_}
    whole = filled(shardinit.defer(holding, torch.empty, SHAPE), rules=rules)
    assert_windows(filled(shard(torch.empty, split), rules=rules), whole)
    assert_windows(filled(shard(torch.empty, split), init=xavier), whole)
    shardinit.defer(xavier, edited := shard(torch.empty, split))
    edited.double()
    assert_windows(filled(edited), whole.double())
    live = mark(torch.zeros(SPLITS[split][0]), SHAPE, *SPLITS[split][1:])
    assert_windows(shardinit.init.xavier_uniform_(live, key=Key(0, "weight")), whole)


@pytest.mark.parametrize("has_hook", [False, True])
@pytest.mark.parametrize("split", SPLITS)
def test_every_way_of_loading_reads_the_windows(split, has_hook, tmp_path):
    save_file({"weight": (whole := torch.randn(SHAPE))}, file := tmp_path / "w.safetensors")
    shape, *where = SPLITS[split]

    def build():
        module = holding(torch.zeros, shape)
        mark(module.weight, SHAPE, *where)
        if has_hook:
            module.register_load_state_dict_pre_hook(lambda *_: None)
        return module

    assert_windows(filled(shardinit.defer(build), checkpoint=file), whole)
    assert_windows(filled(shardinit.load(shardinit.defer(build), file)), whole)
    assert_windows(filled(shardinit.defer(lambda: shardinit.load(build(), file))), whole)
    assert_windows(shardinit.load(build(), file).weight, whole)


def test_a_deferred_shard_saves_as_the_whole_tensor(tmp_path):
    shardinit.save(shard(torch.randn, "rows"), tmp_path, seed=0)
    whole = filled(shardinit.defer(holding, torch.randn, SHAPE))
    assert same_bits(load_file(tmp_path / "model.safetensors")["weight"], whole)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"global_offsets": (4, 0)}, "tuples of those"),
        ({"global_offsets": ((4, 0),)}, "one entry for each window"),
        ({"global_shape": (8,)}, "needs 1 dims"),
        ({"global_offsets": ((2, 0), (7, 0))}, "outside the global"),
        ({"local_offsets": ((0, 0), (3, 0))}, "outside the local"),
        ({"global_offsets": ((2, 0), (3, 0))}, "overlap in the global"),
        ({"local_offsets": ((0, 0), (1, 0))}, "overlap in the local"),
    ],
)
def test_attributes_that_do_not_fit_are_refused(wrong, message):
    module = shard(torch.randn, "two windows")
    vars(module.weight).update(wrong)
    with pytest.raises(ValueError, match=message):
        filled(module)
    assert module.weight.is_meta
