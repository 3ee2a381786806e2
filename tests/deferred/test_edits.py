"""What users do to a model between `defer` and `materialize`."""

import copy
import functools
import gc
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh
from torch.nn.utils import parametrizations
from torch.testing._internal.two_tensor import TwoTensor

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


def _set_data(tensor, compute):
    tensor.data = compute(tensor.data)


def _load_by_hand(model):
    for value in model.state_dict().values():
        value.data.copy_(torch.arange(value.numel()).view(value.shape))


APPLIED = {
    "init": lambda m: nn.init.zeros_(m.head.weight),
    "slice": lambda m: m.head.weight.detach()[0].fill_(1),
    "data_of_a_view": lambda m: torch.narrow(m.head.weight, 1, 2, 2).data.zero_(),
    "index": lambda m: m.head.weight.data.__setitem__([1, 4], 3),
    "inplace": lambda m: nn.functional.relu(m.head.weight.data, True),
    "scale": lambda m: m.head.weight.detach().mul_(2),
    "foreach": lambda m: torch._foreach_mul_([p.data for p in m.parameters()], 2),
    "out": lambda m: torch.neg(m.embed.weight.data, out=m.head.weight.data),
    "copy": lambda m: m.head.weight.data.copy_(m.embed.weight),
    "derived": lambda m: setattr(m.head, "weight", nn.Parameter(m.head.weight * 2)),
    "wrapped_again": lambda m: setattr(m.head, "weight", nn.Parameter(m.embed.weight)),
    "transposed": lambda m: _set_data(m.head.weight, torch.t),
    "scale_and_cast": lambda m: _set_data(m.head.weight, lambda w: (w * 0.5).bfloat16()),
    "values": lambda m: _set_data(m.head.weight, lambda w: torch.eye(11, 6)),
    "apply": lambda m: m.head._apply(torch.neg),
    "tie_in_the_dict": lambda m: m.head._parameters.update(weight=m.embed.weight),
    "parametrized": lambda m: parametrizations.weight_norm(m.head),
    "write_then_cast": lambda m: (nn.init.ones_(m.head.weight), m.half()),
    "loader": _load_by_hand,
    "load_state_dict": lambda m: m.load_state_dict(materialized(Net, seed=1).state_dict()),
    "overwritten_draw": lambda m: m.head.weight.data.normal_().fill_(2),
}
LOST = {
    "init": lambda m: nn.init.xavier_normal_(m.head.weight),
    "init_of_data": lambda m: m.head.weight.data.normal_(std=0.01),
    "init_of_a_view": lambda m: m.state_dict()["head.weight"][0].data.uniform_(),
    "noise": lambda m: m.head.weight.data.add_(torch.randn_like(m.head.weight)),
    "trunc_normal": lambda m: nn.init.trunc_normal_(m.head.weight.data),
    "orthogonal": lambda m: nn.init.orthogonal_(tensor=m.head.weight),
    "sparse": lambda m: nn.init.sparse_(m.head.weight, 0.5),
    "through_a_closure": lambda m: shardinit.defer(lambda: (m.head.weight.data.zero_(), Net())),
    "parameter": lambda m: setattr(m.head, "weight", nn.Parameter(_meta(11, 6))),
    "data": lambda m: setattr(m.head.weight, "data", _meta(11, 6)),
    "data_of_another_dtype": lambda m: setattr(m.head.weight, "data", _meta(11, 6).half()),
    "copy_of_nothing": lambda m: m.head.weight.data.copy_(_meta(11, 6)),
    "module": lambda m: setattr(m, "head", nn.Linear(6, 2, bias=False, device="meta")),
    "unannounced": lambda m: nn.functional.embedding(_meta(2).long(), m.head.weight, max_norm=1.0),
    "write_then_cast": lambda m: (nn.init.normal_(m.head.weight), m.half()),
}


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy], ids=["as_is", "copied"])
@pytest.mark.parametrize("name", APPLIED)
def test_a_write_outside_defer_is_applied(name, then):
    model, eager = shardinit.defer(Net), materialized(Net)
    APPLIED[name](model), APPLIED[name](eager)
    model = then(model)
    shardinit.materialize(model, seed=0)
    assert _state(model) == _state(eager)
    assert [type(p) for p in model.parameters()] == [type(p) for p in eager.parameters()]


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
    nn.init.trunc_normal_ = torch.no_grad()(nn.init.trunc_normal_)
    before = _torch_as_it_stands()
    model = shardinit.defer(llama)
    assert _torch_as_it_stands() != before
    shardinit.materialize(model, seed=0)
    assert _torch_as_it_stands() == before
    shardinit.defer(Net)
    gc.collect()
    assert _torch_as_it_stands() == before


def test_torch_is_as_it_was_once_no_model_is_deferred():
    run_alone(_watches_only_while_a_model_is_deferred)


TOO_EARLY = {
    "forward": lambda m: m(torch.zeros(1, 2, dtype=torch.long)),
    "to_cuda": lambda m: m.to("cuda"),
    "cuda": lambda m: m.cuda(),
    "to_cpu": lambda m: m.to(device="cpu", dtype=torch.half),
    "item": lambda m: m.lm_head.weight.sum().item(),
    "branch": lambda m: bool(m.lm_head.weight.any()),
    "copy_out": lambda m: torch.empty(()).copy_(m.lm_head.weight[0, 0]),
    "save_pretrained": lambda m: m.save_pretrained("saved"),
}


@pytest.mark.parametrize("name", TOO_EARLY)
def test_using_a_deferred_model_says_to_materialize_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shardinit.defer(llama)
    with pytest.raises(shardinit.UninitializedError, match=r"still deferred.*materialize"):
        TOO_EARLY[name](model)
    shardinit.materialize(model, seed=0)
    assert model_bytes(model) == model_bytes(materialized(llama))


def test_a_deferred_model_can_be_traced_on_meta_inputs():
    model = shardinit.defer(lambda: nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)))
    assert model(_meta(5, 2)).shape == (5, 3)
    assert len(torch.export.export(model, (_meta(5, 2),)).state_dict) == 4
    shardinit.materialize(model, seed=0)
    assert model[1].weight.tolist() == [1, 1, 1]


def _steps(optimiser, model):
    for _ in range(2):
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
        optimiser.step()
    return _state(model)


_ADAGRAD = functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.5)


@pytest.mark.parametrize("make", [torch.optim.AdamW, _ADAGRAD])
def test_an_optimiser_may_be_built_before_materialize(make):
    model, eager = shardinit.defer(Net), materialized(Net)
    optimiser = make(model.parameters())
    shardinit.materialize(model, seed=0)
    assert _steps(optimiser, model) == _steps(make(eager.parameters()), eager)


def test_a_parameter_keeps_its_own_class():
    class Tagged(nn.Parameter):
        def doubled(self):
            return 2 * self

    model = shardinit.defer(lambda: nn.ParameterList([Tagged(torch.ones(2))]))
    assert isinstance(model[0], Tagged)
    model[0].data.copy_(model[0].doubled())
    shardinit.materialize(model)
    assert (type(model[0]), model[0].tolist()) == (Tagged, [2, 2])


def test_a_write_to_a_state_dict_from_before_materialize_raises():
    model = shardinit.defer(Net)
    state = model.state_dict()
    shardinit.materialize(model, seed=0)
    with pytest.raises(RecordingError, match="before materialize"):
        state["head.weight"].zero_()


@pytest.mark.parametrize(
    "write",
    [lambda w: w.data.zero_(), lambda w: w[0].data.zero_(), lambda w: _set_data(w, torch.neg)],
)
def test_a_write_to_a_wrapper_subclass_raises(write):
    def build():
        return nn.ParameterList([nn.Parameter(TwoTensor(torch.ones(2, 2), torch.ones(2, 2)))])

    assert type(materialized(build)[0]) is TwoTensor
    model = shardinit.defer(build)
    write(model[0])
    with pytest.raises(RecordingError, match="written to after defer"):
        shardinit.materialize(model)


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


def _shard_of_other_values(model):
    mesh = init_device_mesh("cpu", (2,))
    model.head.weight = nn.Parameter(
        distribute_tensor(model.head.weight.data * 2, mesh, [Shard(1)])
    )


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
        *itertools.permutations([LOST["init_of_data"], sharded]),
        (sharded, LOST["trunc_normal"]),
        (sharded, lambda m: m.head.weight.to_local().data.zero_()),
        (_shard_of_other_values, lambda m: m),
    ]:
        model = shardinit.defer(Net)
        first(model), second(model)
        with pytest.raises(RecordingError, match=r"head\.weight"):
            shardinit.materialize(model, seed=0)
    model = sharded(shardinit.defer(Net))
    optimiser = _ADAGRAD(model.parameters())
    with pytest.raises(shardinit.UninitializedError, match=r"forward.*still deferred"):
        model(torch.zeros(1, 2, dtype=torch.long))
    shardinit.materialize(model, seed=0)
    assert all(type(parameter) is DTensor for parameter in model.parameters())
    for parameter in model.parameters():
        parameter.grad = 2 * parameter.detach()
    optimiser.step()
    found["adagrad"] = _state(model)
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
    eager = materialized(Net)
    sum(parameter.square().sum() for parameter in eager.parameters()).backward()
    _ADAGRAD(eager.parameters()).step()
    assert found["adagrad"] == _state(eager)
    assert found["cast_after"] == found["cast"]
    assert found["edit"] == found["edit_after"] == _state(materialized(lambda: _adapt(Net())))
