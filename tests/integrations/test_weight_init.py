"""`WeightInitMixin` gives its scheme to any model, with the same values for every layout."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import shardinit
from shardinit import Key, WeightInitMixin
from tests.parallel import models
from tests.support.bits import model_bytes, same_bits
from tests.support.models import on_meta
from tests.support.ranks import run_ranks


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.full((6,), 7.0))


class Zoo(WeightInitMixin, nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 6, padding_idx=5)
        self.bag = nn.EmbeddingBag(7, 6, padding_idx=0)
        self.linear = nn.Linear(6, 5)
        self.conv = nn.ConvTranspose2d(2, 3, 2)
        self.rnn = nn.GRUCell(2, 3)
        self.norms = nn.Sequential(
            nn.LayerNorm((2, 3)), nn.GroupNorm(2, 6), nn.BatchNorm1d(6), RMSNorm(), nn.RMSNorm(6)
        )
        self.attention = nn.MultiheadAttention(6, 2)
        self.token = nn.Parameter(torch.full((3, 6), 7.0))
        self.head = nn.Linear(6, 7, bias=False)
        self.head.weight = self.embed.weight

    def forward(self):
        raise NotImplementedError


class Overriding(Zoo):
    def _init_weights(self, module, std=0.02):
        super()._init_weights(module, std)
        if module is self.linear:
            module.weight.data.normal_(0.0, 2.0)
            module.bias.data.uniform_(3, 4)
        elif module is self.rnn:
            nn.init.trunc_normal_(module.weight_ih, a=-0.6, b=0.6)
            nn.init.eye_(module.weight_hh)
        elif module is self.conv:
            nn.init.kaiming_normal_(module.weight)
            module.bias.copy_(module.weight[0, :, 0, 0])  # reading a slice is harmless


class Writing(Zoo):
    def _init_weights(self, module, std=0.02):
        super()._init_weights(module, std)
        if module is self.linear:
            self.write(module.weight)


WRITES = {
    "row": lambda weight: weight[3].zero_(),
    "rows of data": lambda weight: weight.data[:2].normal_(),
    "assignment": lambda weight: weight.__setitem__(3, 0.0),
    "chunk": lambda weight: nn.init.ones_(weight.chunk(2)[1]),
    "bernoulli_": lambda weight: weight.bernoulli_(0.5),
}


def initialised(build, config=None, seed=5):
    model = build()
    if config is not None:
        shardinit.shard(model, config)
    torch.manual_seed(seed)
    model.init_weights()
    return model


def _written(write):
    model = shardinit.shard(Writing())
    model.write = write
    try:
        model.init_weights()
    except shardinit.Error as error:
        return str(error)
    return model_bytes(model)["linear.weight"]


def _on_two_ranks():
    seed = 5 + dist.get_rank()
    return {
        "initialised": {
            (build, size): model_bytes(initialised(build, {"sharding_size": size}, seed))
            for build in (Zoo, Overriding)
            for size in (1, 2)
        },
        "written": {name: _written(write) for name, write in WRITES.items()},
    }


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(2, _on_two_ranks)


def materialised(model):
    shardinit.materialize(model, seed=1)
    return model


def initialising(build):
    model = build()
    model.init_weights()
    return model


def dirty(build):
    model = build()
    for tensor in model.state_dict().values():
        tensor.fill_(7)
    return model


WAYS = {
    "directly": lambda build: initialising(lambda: dirty(build)),
    "on meta": lambda build: materialised(on_meta(build)),
    "inside defer": lambda build: materialised(shardinit.defer(initialising, build)),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_generic_scheme(way):
    state = WAYS[way](Zoo).state_dict()
    assert state["embed.weight"][5].count_nonzero() == state["bag.weight"][0].count_nonzero() == 0
    assert 0.3 < state.pop("attention.in_proj_weight").abs().max() < (6 / 24) ** 0.5  # Glorot's
    drawn = []
    for name, tensor in state.items():
        if name.endswith(("bias", "bias_ih", "bias_hh", "running_mean", "num_batches_tracked")):
            assert (tensor == 0).all(), name
        elif name.startswith("norms"):
            assert (tensor == 1).all(), name
        else:
            assert 0.01 < tensor.std() < 0.03, name
            drawn.append(tensor[tensor != 0])
    assert torch.cat(drawn).std().item() == pytest.approx(0.02, rel=0.15)


def test_a_meta_model_takes_the_draws_of_its_names():
    expected = shardinit.init.normal_(torch.empty(5, 6), std=0.02, key=Key(1, "linear.weight"))
    assert same_bits(WAYS["on meta"](Zoo).linear.weight, expected)
    assert model_bytes(WAYS["on meta"](Overriding)) == model_bytes(WAYS["inside defer"](Overriding))


@pytest.mark.parametrize("way", WAYS)
def test_an_override_governs_the_model_and_a_nested_one_its_subtree(way):
    class Tower(nn.Sequential):
        def _init_weights(self, module):
            for parameter in module.parameters(recurse=False):
                nn.init.constant_(parameter, 2.0)

    class AtOnce(nn.Sequential):
        def _init_weights(self):
            nn.init.constant_(self[0].weight, 3.0)

    def build():
        model = Overriding()
        model.tower = Tower(nn.Sequential(nn.Linear(2, 2)), AtOnce(nn.Linear(2, 2)))
        model.after = nn.Linear(2, 2)
        return model

    model = WAYS[way](build)
    assert ((model.linear.bias > 3) & (model.linear.bias < 4)).all()
    assert torch.equal(model.rnn.weight_hh, torch.eye(9, 3))
    values = [parameter.unique().tolist() for parameter in model.tower.parameters()]
    assert values == [[2.0], [2.0], [3.0], [2.0]]
    assert (model.after.bias == 0).all()


def test_a_nested_transformers_model_keeps_its_own_scheme():
    class Composite(nn.Module, WeightInitMixin):
        def __init__(self):
            super().__init__()
            self.text = models.Causal("llama", pad_token_id=2).lm
            self.projector = nn.Linear(16, 64)

    model = WAYS["on meta"](Composite)
    assert model.projector.weight.std().item() == pytest.approx(0.02, rel=0.15)
    assert model.text.lm_head.weight.std().item() == pytest.approx(0.2, rel=0.15)
    assert (model.text.model.embed_tokens.weight[2] == 0).all()
    eager = transformers.LlamaForCausalLM(model.text.config)
    assert same_bits(model.text.model.rotary_emb.inv_freq, eager.model.rotary_emb.inv_freq)


def test_an_initialised_module_is_skipped():
    model = dirty(Overriding)
    model.linear._is_initialized = True
    model.init_weights()
    assert (model.linear.weight == 7).all()
    assert (model.token != 7).all()

    model = on_meta(Zoo)
    model.linear._is_initialized = True
    with pytest.raises(shardinit.UninitializedError, match=r"linear\.weight"):
        shardinit.materialize(model, seed=0)


def test_on_meta_a_buffer_that_no_scheme_writes_is_refused():
    model = on_meta(Zoo)
    model.register_buffer("frequencies", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(shardinit.UninitializedError, match="frequencies"):
        shardinit.materialize(model, seed=0)


@pytest.mark.parametrize("build", [Zoo, Overriding])
@pytest.mark.parametrize("sharding_size", [1, 2])
def test_init_weights_on_shards_follows_the_first_ranks_seed(by_rank, build, sharding_size):
    for results in by_rank:
        assert results["initialised"][build, sharding_size] == model_bytes(initialised(build))


@pytest.mark.parametrize("name", WRITES)
def test_a_write_that_torch_would_get_wrong_on_shards_raises(by_rank, name):
    assert all("let shardinit.materialize call" in results["written"][name] for results in by_rank)


def test_init_weights_patches_nothing_in_torch():
    def snapshot():
        owners = (nn.Module, nn.init, torch.Tensor)
        items = (item for owner in owners for item in vars(owner).items())
        return [(name, id(value), id(getattr(value, "__code__", None))) for name, value in items]

    seen = []

    class Watching(Zoo):
        def _init_weights(self, module, std=0.02):
            seen.append(snapshot())

    before = snapshot()
    Watching().init_weights()
    assert seen[0] == before == snapshot()
