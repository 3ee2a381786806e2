"""A checkpoint or a rule overwrites tensors that have values, in place."""

import copy

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit
from shardinit import CheckpointError, RecordingError
from tests.support.bits import model_bytes, same_bits
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone, run_ranks


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 5)
        self.up = nn.Linear(5, 5)
        self.norm = nn.BatchNorm1d(5)
        self.head = nn.Linear(5, 13, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.arange(5.0), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.up(self.embed(tokens))))


class WithMixin(Net, shardinit.FSDP2Mixin):
    pass


def trained():
    torch.manual_seed(1)
    model = Net()
    model(torch.arange(4))
    torch.manual_seed(2)
    return model


def write(path, model, **changes):
    tensors = model.state_dict() | changes
    save_file({key: t.clone() for key, t in tensors.items() if t is not None}, path)
    return path


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "model.safetensors", trained())


def materialized():
    shardinit.materialize(model := shardinit.defer(Net), seed=0)
    return model


def with_a_live_layer():
    model = shardinit.defer(Net)
    model.up, model.norm = nn.Linear(5, 5), nn.BatchNorm1d(5)
    return model


def for_inference():
    with torch.inference_mode():
        return Net()


def transposed():
    model = Net()
    model.up.weight = nn.Parameter(torch.zeros(5, 5).t())
    return model


WAYS = {
    "load": lambda model, path, **options: shardinit.load(model, path, **options),
    "in defer": lambda model, path, **options: shardinit.defer(
        shardinit.load, model, path, **options
    ),
    "materialize": lambda model, path, **options: shardinit.materialize(
        model, checkpoint=path, **options
    ),
}
each_way = pytest.mark.parametrize("load", WAYS.values(), ids=WAYS)


def live_memory(model):
    tensors = (*model.parameters(), *model.buffers())
    return {id(t): t.data_ptr() for t in tensors if not t.is_meta}


@each_way
@pytest.mark.parametrize("build", [Net, materialized, with_a_live_layer, for_inference, transposed])
def test_tensors_that_have_values_are_loaded_where_they_lie(load, build, path):
    model = build()
    memory = live_memory(model)
    load(model, path)
    shardinit.materialize(model)
    assert model_bytes(model) == model_bytes(trained())
    assert memory.items() <= live_memory(model).items()
    assert model.head.weight is model.embed.weight


@each_way
@pytest.mark.parametrize("build", [Net, with_a_live_layer])
def test_bad_headers_change_nothing(load, build, tmp_path):
    model = build()
    before = model_bytes(model.up)
    for change, message in [(None, "no values for 1"), (torch.ones(3), "wrong shapes")]:
        write(path := tmp_path / "bad.safetensors", trained(), **{"norm.bias": change})
        with pytest.raises(CheckpointError, match=message):
            load(model, path)
        assert model_bytes(model.up) == before
    with torch.no_grad():
        model.norm.bias.fill_(3)
    load(model, path, key_map={"norm.bias": None}, allow_missing="norm.bias")
    assert model.norm.bias.eq(3).all()
    assert model_bytes(model.up) == model_bytes(trained().up)


@each_way
def test_a_fault_in_the_values_names_what_was_overwritten(load, tmp_path):
    path = write(tmp_path / "w.safetensors", trained(), **{"head.weight": torch.ones(13, 5)})
    with pytest.raises(CheckpointError, match=r"(?s)ties.*overwritten.*embed\.weight, up\.weight"):
        load(Net(), path)


class Blending(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "bias"] = state[prefix + "bias"] + self.weight[:, 0]
        super()._load_from_state_dict(state, prefix, *rest)


@each_way
def test_a_hook_sees_the_values_from_before_the_load(load, tmp_path):
    saved, model, expected = nn.Linear(3, 3), Blending(3, 3), Blending(3, 3)
    nn.Linear.load_state_dict(plain := nn.Linear(3, 3), model.state_dict())
    expected.weight = plain.weight
    expected.load_state_dict(saved.state_dict())
    load(model, write(tmp_path / "w.safetensors", saved))
    assert model_bytes(model) == model_bytes(expected)


class Remembering(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.drift = state[prefix + "bias"] - self.bias.detach()
        super()._load_from_state_dict(state, prefix, *rest)


@each_way
@pytest.mark.parametrize("is_deferred", [False, True], ids=["live", "partly deferred"])
def test_an_attribute_that_a_hook_sets_has_the_values_from_before(load, is_deferred, tmp_path):
    saved = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    second = shardinit.defer(nn.Linear, 3, 3) if is_deferred else nn.Linear(3, 3)
    model = nn.Sequential(Remembering(3, 3), second)
    expected = saved[0].bias - model[0].bias
    load(model, write(tmp_path / "w.safetensors", saved))
    shardinit.materialize(model)
    assert same_bits(model[0].drift, expected.detach())


def test_a_hook_that_draws_needs_the_seed_of_materialize(tmp_path):
    def draw(module, state, prefix, *rest):
        state[prefix + "bias"] = torch.randn(3)

    (model := nn.Linear(3, 3)).register_load_state_dict_pre_hook(draw)
    path = write(tmp_path / "w.safetensors", saved := nn.Linear(3, 3))
    with pytest.raises(CheckpointError, match="random values for bias, and load has no seed"):
        shardinit.load(model, path)
    shardinit.materialize(model, checkpoint=path, seed=0)
    assert same_bits(model.weight, saved.weight)


def test_a_new_head_that_has_values_keeps_them_once_it_may_be_missing(path):
    model = shardinit.defer(Net)
    model.score = nn.Linear(5, 2)
    before = model_bytes(model.score)
    with pytest.raises(CheckpointError, match="keep the values that they have, pass allow_missing"):
        shardinit.materialize(model, checkpoint=path)
    shardinit.materialize(model, checkpoint=path, allow_missing="score")
    assert model_bytes(model.score) == before


def test_backward_notices_that_its_weights_were_overwritten(path):
    loss = (model := Net())(torch.arange(4)).sum()
    shardinit.load(model, path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_expanded_tensor_is_refused(path):
    model = Net()
    model.norm.running_mean = torch.zeros(1).expand(5)
    with pytest.raises(RecordingError, match=r"norm\.running_mean.*contiguous"):
        shardinit.load(model, path)
    model.norm.running_mean = model.norm.running_mean.contiguous()
    assert model_bytes(shardinit.load(model, path)) == model_bytes(trained())


@pytest.mark.parametrize("build", [Net, with_a_live_layer])
def test_a_rule_gives_a_live_tensor_what_it_gives_a_deferred_one(build):
    rules = {"up.weight": "nn.init.normal_"}
    shardinit.materialize(expected := shardinit.defer(Net), seed=3, rules=rules)
    model = build()
    weight, bias = model.up.weight, model.up.bias.clone()
    assert shardinit.materialize(model, seed=3, rules=rules)["up.weight"].source == "rule"
    assert same_bits(weight, expected.up.weight)
    assert same_bits(model.up.bias, bias)


def test_init_may_not_change_what_has_values_unless_a_rule_replaces_it():
    def init(model):
        model.norm.reset_parameters()  # to the values that it has
        model.up.reset_parameters()

    model = with_a_live_layer()
    with pytest.raises(RecordingError, match=r"have values already: up\.weight, up\.bias\. "):
        shardinit.materialize(model, seed=0, init=init)
    shardinit.materialize(model, seed=0, init=init, rules={"up": "nn.init.zeros_"})
    assert not model.up.weight.any()


def test_a_rule_does_not_make_copies_of_parts_that_are_filled_one_by_one():
    rules = {"weight": "nn.init.normal_"}
    deferred = shardinit.defer(lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    for first, second in (copy.deepcopy(deferred), deferred):
        for _ in range(2):
            shardinit.materialize(first, seed=0, rules=rules)
        with pytest.raises(RecordingError, match=r"weight would be a copy .* a seed of its own"):
            shardinit.materialize(second, seed=0, rules=rules)
        shardinit.materialize(second, seed=1, rules=rules)
        assert not same_bits(first.weight, second.weight)


def train_load_and_train(path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(4)).square().mean().backward()
        optimizer.step()

    model, expected = Net(), trained()
    fully_shard(model.up)
    fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step(model, optimizer)
    with torch.no_grad():
        model(torch.arange(4))  # which leaves the root gathered

    with pytest.raises(CheckpointError, match="nowhere"):
        shardinit.load(model, path.with_name("nowhere.safetensors") if dist.get_rank() else path)
    shardinit.load(model, path)
    assert model_bytes(model) == model_bytes(expected)
    step(model, optimizer)
    step(expected, torch.optim.SGD(expected.parameters(), lr=0.1))
    torch.testing.assert_close(model.up.weight.full_tensor(), expected.up.weight)

    (own := WithMixin()).fully_shard(checkpoint=path, rules={"up.bias": "nn.init.zeros_"})
    assert model_bytes(own.norm) == model_bytes(trained().norm)
    assert not own.up.bias.full_tensor().any()

    mixed = with_a_live_layer()
    for module in (mixed.up, mixed.norm, mixed):
        fully_shard(module)
    with pytest.raises(CheckpointError, match="nowhere"):
        shardinit.load(mixed, path.with_name("nowhere.safetensors") if dist.get_rank() else path)
    with pytest.raises(ValueError, match=r"seed is required, since embed\.weight is random"):
        shardinit.materialize(mixed)  # also on the rank that found its file
    shardinit.materialize(shardinit.load(mixed, path))
    assert model_bytes(mixed) == model_bytes(trained())


def test_fsdp2_and_the_optimiser_go_on_with_the_loaded_shards(path):
    run_ranks(2, train_load_and_train, path)


def growth_of_a_load(path):
    model = nn.Linear(2048, 8192, bias=False)  # 64 MiB, from 32 MiB of bfloat16
    shardinit.load(nn.Linear(2, 2), write(path.with_name("small.safetensors"), nn.Linear(2, 2)))
    with peak_growth() as growth:
        shardinit.load(model, path)
    assert model.weight.eq(2).all()
    return growth.bytes


def test_a_load_in_place_makes_no_copy_of_the_tensor(tmp_path):
    path = tmp_path / "large.safetensors"
    save_file({"weight": torch.full((8192, 2048), 2, dtype=torch.bfloat16)}, path)
    assert run_alone(growth_of_a_load, path) < 48 * MiB
