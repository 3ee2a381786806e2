"""What users do to a model between `defer` and `materialize`."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations

import shardinit
from shardinit import Key, RecordingError, init
from shardinit.model.paths import canonical
from tests.support.bits import bytes_of, model_bytes, same_bits, tensors_of
from tests.support.eager import materialized
from tests.support.models import Net, llama
from tests.support.ranks import run_alone, run_ranks


def _wrap(model):
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    return model


def _stage(model):
    model = copy.deepcopy(model)
    model.embed, model.layers[0] = None, nn.Identity()
    return model


def _tie(model):
    model.head.weight = model.embed.weight
    return model


def _cast_by_hand(model):
    model.head.weight.data = model.head.weight.data.half()
    return model


def _swap_layers(model):
    model.layers = nn.ModuleList(reversed(model.layers))
    return model


HARMLESS = {
    "cast": lambda model: model.to(torch.bfloat16),
    "cast_twice": lambda model: model.half().double(),
    "cast_a_part": lambda model: (model.head.bfloat16(), model)[1],
    "cast_by_hand": _cast_by_hand,
    "freeze": lambda model: model.requires_grad_(False),
    "wrap": _wrap,
    "nest": lambda model: nn.Sequential(model),
    "deepcopy": copy.deepcopy,
    "cast_a_copy": lambda model: copy.deepcopy(model).half(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "stage": _stage,
    "tie": _tie,
    "tie_and_cast": lambda model: _tie(model).bfloat16(),
    "swap_layers": _swap_layers,
    "state_dict": lambda model: (model.state_dict(), repr(model), model.eval())[2],
}


def _state(model):
    tensors = tensors_of(model).items()
    return {canonical(name): (t.dtype, t.requires_grad, bytes_of(t)) for name, t in tensors}


@pytest.mark.parametrize("name", HARMLESS)
def test_an_edit_before_materialize_equals_the_edit_after(name):
    model = HARMLESS[name](shardinit.defer(Net))
    shardinit.materialize(model, seed=0)
    assert _state(model) == _state(HARMLESS[name](materialized(Net)))


def test_a_copy_and_its_original_are_independent():
    model = shardinit.defer(Net)
    twin = copy.deepcopy(model).half()
    shardinit.materialize(twin, seed=1)
    assert all(parameter.is_meta for parameter in model.parameters())
    shardinit.materialize(model, seed=0)
    assert _state(model) == _state(materialized(Net))


def test_parts_materialize_one_by_one_to_the_values_of_the_whole():
    model = shardinit.defer(Net)
    for part in (model.layers[1], model.head, model):
        shardinit.materialize(part, seed=0)
    assert _state(model) == _state(materialized(Net))


def test_a_materialized_model_keeps_no_trace():
    model, eager = materialized(Net), Net()
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in eager.modules()]
    assert b"shardinit" not in pickle.dumps(model)


def _meta(*shape):
    return torch.empty(shape, device="meta")


LOST = {
    "init": lambda m: nn.init.zeros_(m.head.weight),
    "init_of_data": lambda m: m.head.weight.data.normal_(std=0.01),
    "trunc_normal": lambda m: nn.init.trunc_normal_(m.head.weight.data),
    "orthogonal": lambda m: nn.init.orthogonal_(tensor=m.head.weight),
    "sparse": lambda m: nn.init.sparse_(m.head.weight, 0.5),
    "through_a_closure": lambda m: shardinit.defer(lambda: (m.head.weight.data.zero_(), Net())),
    "slice": lambda m: m.head.weight.detach()[0].fill_(1),
    "scale": lambda m: m.head.weight.detach().mul_(2),
    "parameter": lambda m: setattr(m.head, "weight", nn.Parameter(_meta(11, 6))),
    "derived": lambda m: setattr(m.head, "weight", nn.Parameter(m.head.weight * 2)),
    "data": lambda m: setattr(m.head.weight, "data", _meta(11, 6)),
    "transposed": lambda m: setattr(m.head.weight, "data", m.head.weight.data.t()),
    "module": lambda m: setattr(m, "head", nn.Linear(6, 2, bias=False, device="meta")),
    "parametrized": lambda m: parametrizations.weight_norm(m.head),
    "write_then_cast": lambda m: (nn.init.ones_(m.head.weight), m.half()),
}


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy], ids=["as_is", "copied"])
@pytest.mark.parametrize("name", LOST)
def test_an_edit_that_would_be_lost_raises(name, then):
    model = shardinit.defer(Net)
    LOST[name](model)
    model = then(model)
    with pytest.raises(RecordingError, match=r"head\..*\n.*defer\(edit, model\)"):
        shardinit.materialize(model, seed=0)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_other_models_work_as_ever_while_one_is_deferred():
    _waiting, layer = shardinit.defer(Net), nn.Linear(2, 2)
    loss = layer(torch.ones(2, requires_grad=True)).sum()
    layer.weight.data.zero_()
    loss.backward()  # a write through `.data` is still unseen by autograd
    layer.weight.data = torch.ones(2, 2)
    doubled = torch.compile(lambda: layer.weight.data * 2, fullgraph=True, backend="eager")
    assert doubled().tolist() == [[2, 2], [2, 2]]


def _torch_as_it_stands():
    hooks = nn.modules.module._global_parameter_registration_hooks
    return [set(vars(nn.Parameter)), set(vars(torch.Tensor)), len(hooks), nn.init.dirac_.__code__]


def _watches_only_while_a_model_is_deferred():
    before = _torch_as_it_stands()
    model = shardinit.defer(llama)
    assert _torch_as_it_stands() != before
    shardinit.materialize(model, seed=0)
    assert _torch_as_it_stands() == before


def test_torch_is_as_it_was_once_no_model_is_deferred():
    run_alone(_watches_only_while_a_model_is_deferred)


def test_to_empty_raises():
    with pytest.raises(shardinit.UninitializedError, match=r"to_empty.*embed\.weight"):
        shardinit.materialize(shardinit.defer(Net).to_empty(device="cpu"), seed=0)


def test_a_new_part_with_values_is_left_alone():
    model = shardinit.defer(Net)
    model.head = nn.Linear(6, 2)
    before = model_bytes(model.head)
    shardinit.materialize(model, seed=0)
    assert model_bytes(model.head) == before


def _adapt(model, scale=0.5):
    with torch.no_grad():
        model.layers[0].weight.mul_(scale)
        model.layers[1].bias.zero_()
        model.embed.weight[3].normal_()
    model.adapter = nn.Linear(6, 2)
    nn.init.normal_(model.adapter.weight)
    return model


def test_an_edit_through_defer_is_recorded():
    model = shardinit.defer(Net)
    assert shardinit.defer(_adapt, model, scale=0.25) is model
    shardinit.materialize(model, seed=0)
    plain = materialized(Net)
    assert same_bits(model.layers[0].weight, plain.layers[0].weight * 0.25)
    assert same_bits(model.layers[1].weight, plain.layers[1].weight)
    assert not model.layers[1].bias.any()
    row = init.normal_(torch.empty(6), key=Key(0, "embed.weight#1"))
    assert same_bits(model.embed.weight[3], row)
    adapter = init.normal_(torch.empty(2, 6), key=Key(0, "adapter.weight"))
    assert same_bits(model.adapter.weight, adapter)


def test_an_edit_may_be_a_method_or_return_nothing():
    model = shardinit.defer(Net)
    shardinit.defer(model.apply, lambda m: isinstance(m, nn.Linear) and nn.init.ones_(m.weight))
    shardinit.defer(lambda m: setattr(m, "head", nn.LayerNorm(3)), model)
    shardinit.materialize(model, seed=0)
    assert (model.layers[0].weight == 1).all()
    assert model.head.weight.tolist() == [1, 1, 1]


def test_an_edit_of_one_end_of_a_tie_reaches_the_other():
    model = _tie(shardinit.defer(Net))
    shardinit.defer(lambda head: head.weight.data.zero_(), model.head)
    shardinit.materialize(model, seed=0)
    assert not model.embed.weight.any()


def test_a_constructor_may_take_a_deferred_module_from_a_closure():
    backbone = shardinit.defer(Net)
    model = shardinit.defer(lambda: nn.ModuleDict({"body": backbone, "top": nn.Linear(11, 2)}))
    shardinit.materialize(model, seed=0)
    assert _state(model.body) == _state(materialized(Net))


def test_transformers_can_resize_a_deferred_model():
    model = shardinit.defer(llama)
    shardinit.defer(model.resize_token_embeddings, 120, mean_resizing=False)
    shardinit.materialize(model, seed=0)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert same_bits(model.lm_head.weight[:101], materialized(llama).lm_head.weight)
    assert 0.015 < model.lm_head.weight[101:].std() < 0.025


def test_a_failed_edit_leaves_no_stale_recipe():
    def edit(model):
        nn.init.zeros_(model.head.weight)
        raise KeyError

    model = shardinit.defer(Net)
    with pytest.raises(KeyError):
        shardinit.defer(edit, model)
    with pytest.raises(RecordingError, match=r"head\.weight"):
        shardinit.materialize(model, seed=0)


def _edits_around_sharding():
    def sharded(model):
        for layer in model.layers:
            fully_shard(layer)
        return fully_shard(model)

    edit = lambda model: shardinit.defer(_adapt, model)  # noqa: E731
    found = {}
    for name, steps in {
        "cast": [HARMLESS["cast"], sharded],
        "cast_after": [sharded, HARMLESS["cast"]],
        "tie": [_tie, sharded],
        "wrap": [_wrap, sharded],
        "edit": [edit, sharded],
        "edit_after": [sharded, edit],
    }.items():
        model = shardinit.defer(Net)
        for step in steps:
            model = step(model)
        shardinit.materialize(model, seed=0)
        found[name] = _state(model)
    for first, second in [
        *itertools.permutations([LOST["init"], sharded]),
        *itertools.permutations([lambda m: m.head.weight.data.zero_(), sharded]),
        (sharded, LOST["trunc_normal"]),
        (sharded, lambda m: setattr(m.head.weight, "data", m.head.weight.data * 0)),
    ]:
        model = shardinit.defer(Net)
        first(model), second(model)
        with pytest.raises(RecordingError, match=r"head\.weight"):
            shardinit.materialize(model, seed=0)
    for replace in [
        lambda m: setattr(m, "head", nn.Linear(6, 2)),
        lambda m: parametrizations.weight_norm(m.head),
    ]:
        with pytest.raises(RecordingError, match=r"replaces head\.weight.*before sharding"):
            shardinit.defer(replace, sharded(shardinit.defer(Net)))
    return found


def test_edits_hold_before_and_after_sharding():
    found = run_ranks(2, _edits_around_sharding)[1]
    for name in ("cast", "tie", "wrap"):
        assert found[name] == _state(HARMLESS[name](materialized(Net)))
    assert found["cast_after"] == found["cast"]
    assert found["edit"] == found["edit_after"] == _state(materialized(lambda: _adapt(Net())))
