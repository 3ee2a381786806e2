"""A saved tensor that the model should have a place for is an error. Those of cut parts are not."""

import copy
import re

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardinit
from shardinit import CheckpointError
from tests.support.bits import model_bytes
from tests.support.models import llama, on_meta
from tests.support.needs import needs

SMALL = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2}
SMALL |= {"tie_word_embeddings": True}


class Block(nn.Module):
    def __init__(self, bias, norm):
        super().__init__()
        self.proj = nn.Linear(2, 2, bias=bias)
        self.norm = norm()


class Net(nn.Module):
    def __init__(self, layers=3, bias=True, norm=lambda: nn.LayerNorm(2)):
        super().__init__()
        self.body = nn.Module()
        self.body.embed = nn.Embedding(3, 2)
        self.body.layers = nn.ModuleList(Block(bias, norm) for _ in range(layers))
        self.body.towers = nn.ModuleDict({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
        self.head = nn.Linear(2, 3)


@pytest.fixture
def write(tmp_path):
    def write(model, **more):
        tensors = {key: tensor.clone() for key, tensor in (model.state_dict() | more).items()}
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path

    return write


def early(model, path, **options):
    shardinit.materialize(shardinit.load(model, path, **options))


def late(model, path, **options):
    shardinit.materialize(model, checkpoint=path, **options)


def advised(error):
    return eval(re.search("key_map=(.*), or add", str(error.value))[1])


def assert_part_of(model, saved):
    assert model_bytes(model)
    assert model_bytes(model).items() <= model_bytes(saved).items()


@pytest.mark.parametrize("load", [early, late])
@pytest.mark.parametrize("make", [shardinit.defer, on_meta, lambda build: build()])
@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"bias": False}, "0.proj.bias"),
        ({"layers": 2}, "10.norm.bias"),
        ({"layers": 11}, "11.norm.bias"),
        ({"norm": lambda: None}, "0.norm.bias"),
        ({"norm": lambda: nn.RMSNorm(2)}, "0.norm.bias"),
    ],
)
def test_another_architecture_is_refused_and_the_advice_works(load, make, options, first, write):
    path = write(saved := Net(layers=12))
    model = make(lambda: Net(**{"layers": 12} | options))
    with pytest.raises(CheckpointError, match=rf"no place for .*: body\.layers\.{first}") as error:
        load(model, path)
    assert len(str(error.value)) < 800
    load(model, path, key_map=advised(error))
    assert_part_of(model, saved)


def test_a_part_that_was_never_built_is_not_one_that_was_replaced(write):
    with pytest.raises(CheckpointError, match=r"no place .*0\.norm\.bias"):
        late(shardinit.defer(Net, norm=nn.Identity), write(Net()))


def test_the_root_too_should_have_its_bias_and_its_entries(write):
    def stack(count):
        return nn.Sequential(*(nn.Linear(2, 2) for _ in range(count)))

    with pytest.raises(CheckpointError, match="no place for 1 of the saved tensors: bias"):
        late(shardinit.defer(nn.Linear, 2, 2, bias=False), write(nn.Linear(2, 2)))
    with pytest.raises(CheckpointError, match=r"key_map=\{'2': None\}"):
        late(shardinit.defer(stack, 2), write(stack(3)))


@pytest.mark.parametrize("make", [shardinit.defer, on_meta, lambda build: build()])
def test_a_top_level_part_that_the_config_turns_off_is_not_another_head(make, write):
    def encoder(norm=None):
        return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1, norm)

    path = write(saved := encoder(nn.LayerNorm(4)), **{"head.weight": torch.ones(2)})
    with pytest.raises(CheckpointError, match=r"for 2 of the saved tensors: norm\.") as error:
        late(model := make(encoder), path)
    late(model, path, key_map=advised(error))
    assert_part_of(model, saved)


def test_a_module_with_no_weights_is_no_stand_in(write):
    with pytest.raises(CheckpointError, match=r"no place .*0\.norm\.weight"):
        early(Net(norm=nn.ReLU), write(Net(norm=nn.PReLU)))


def test_wrong_shapes_come_first(write):
    with pytest.raises(CheckpointError, match="wrong shapes") as error:
        late(shardinit.defer(Net, layers=2), write(Net(), **{"head.bias": torch.ones(9)}))
    assert "no place" not in str(error.value)


def cut_to_a_stage(model):
    model = copy.deepcopy(model)
    model.body.embed, model.head = None, nn.Identity()
    model.body.layers = model.body.layers[:2]
    model.body.layers[0] = nn.Identity()
    del model.body.layers[1].norm, model.body.towers["a"]
    return model


def rehoused(model):
    stage = nn.Module()
    stage.body = nn.Module()
    stage.body.layers = nn.ModuleList(list(model.body.layers)[:1])
    stage.body.embed = model.body.embed
    return stage


@pytest.mark.parametrize("load", [early, late])
@pytest.mark.parametrize(
    "build",
    [
        lambda: shardinit.defer(lambda: cut_to_a_stage(Net())),
        lambda: shardinit.defer(cut_to_a_stage, shardinit.defer(Net)),
        lambda: cut_to_a_stage(shardinit.defer(Net)),
        lambda: rehoused(shardinit.defer(Net)),
    ],
)
def test_a_stage_loads_from_the_whole_checkpoint_and_again_once_it_has_values(load, build, write):
    model = build()
    for _ in range(2):
        load(model, write(saved := Net()))
        assert_part_of(model, saved)


def test_a_cut_does_not_excuse_what_was_never_built(write):
    for options, key in [({"bias": False}, r"1\.proj\.bias"), ({"layers": 2}, r"2\.norm")]:
        with pytest.raises(CheckpointError, match=f"no place .*{key}"):
            late(cut_to_a_stage(shardinit.defer(Net, **options)), write(Net()))


def test_cuts_that_show_need_no_defer(write):
    model = Net()
    model.body.embed, model.head = None, nn.Identity()
    del model.body.towers["a"]
    early(model, write(saved := Net()))
    assert_part_of(model, saved)


def test_a_stage_whose_layers_were_renumbered_does_not_get_the_first_ones(write):
    def last_stage(model):
        model.body.layers = model.body.layers[2:]
        return model

    path = write(saved := Net())
    with pytest.raises(CheckpointError, match=r"layers\.0\.proj\.weight was body\.layers\.2"):
        shardinit.defer(lambda: shardinit.load(last_stage(Net()), path))
    model = last_stage(shardinit.defer(Net))
    with pytest.raises(CheckpointError, match=r"layers\.0\.proj\.weight was body\.layers\.2"):
        shardinit.load(model, path)
    moves = {"body.layers": None, "body.layers.2": "body.layers.0"}
    early(model, path, key_map=moves)
    assert model_bytes(model) == model_bytes(last_stage(saved))


def test_keys_of_unsaved_buffers_and_those_that_a_hook_takes_are_accepted(write):
    def build():
        model = Net()
        model.head.register_buffer("mask", torch.ones(2), persistent=False)
        model.head.register_load_state_dict_pre_hook(
            lambda module, state, prefix, *rest: state.pop(prefix + "legacy") is None and None
        )
        return model

    more = {"head.mask": torch.zeros(2), "head.legacy": torch.zeros(2)}
    report = shardinit.materialize(model := shardinit.defer(build), checkpoint=write(Net(), **more))
    assert set(report.unused) == set(more)
    assert model.head.mask.all()
    with pytest.raises(CheckpointError, match=r"1 of the saved tensors: head\.other"):
        late(shardinit.defer(build), write(Net(), **more, **{"head.other": torch.zeros(2)}))


@pytest.mark.parametrize("saved_part", ["", "model"])
@pytest.mark.parametrize("own_part", ["", "model"])
def test_a_llama_with_attention_biases_with_or_without_its_prefix(saved_part, own_part, write):
    saved = llama(**SMALL, attention_bias=True)
    legacy = f"{'' if saved_part else 'model.'}layers.0.self_attn.rotary_emb.inv_freq"
    path = write(saved.get_submodule(saved_part), **{legacy: torch.ones(4)})
    model = shardinit.defer(lambda: llama(**SMALL).get_submodule(own_part))
    with pytest.raises(CheckpointError, match=r"no place for 8 .*k_proj\.bias") as error:
        late(model, path)
    late(model, path, key_map=advised(error))
    assert_part_of(model, saved.get_submodule(own_part))


@pytest.mark.integration
def test_keys_that_a_librarys_class_ignores_are_accepted(write):
    class Own(needs("diffusers").ModelMixin):
        _keys_to_ignore_on_load_unexpected = (r"^net\.body\.layers\.2",)

        def __init__(self, layers):
            super().__init__()
            self.net = Net(layers)

    def fewer_layers():
        model = llama(**SMALL | {"num_hidden_layers": 1})
        model._keys_to_ignore_on_load_unexpected = {r"layers\.1\."}
        return model

    for saved, build in [(Own(3), lambda: Own(2)), (llama(**SMALL), fewer_layers)]:
        model = shardinit.defer(lambda build=build: nn.Sequential(build()))
        late(model, write(saved), key_map={"": "0."})
        assert_part_of(model[0], saved)


def test_other_heads_and_the_pooler_of_a_transformers_checkpoint_are_accepted(write):
    transformers = needs("transformers")
    config = transformers.BertConfig(**SMALL, num_attention_heads=2)
    path = write(saved := transformers.BertForPreTraining(config))
    late(model := shardinit.defer(transformers.BertForMaskedLM, config), path)
    assert_part_of(model, saved)
