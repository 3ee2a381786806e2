"""Loading skips `load_state_dict` only where that would make plain copies."""

import types

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardinit
from shardinit.materializing.loading import hooks
from tests.support.bits import model_bytes
from tests.support.models import Net
from tests.support.needs import needs_jit
from tests.support.ranks import fake_rank


def _doubled(state, prefix):
    state[f"{prefix}weight"] = state[f"{prefix}weight"] * 2


def _load_doubled(self, state, prefix, *rest):
    _doubled(state, prefix)
    nn.Module._load_from_state_dict(self, state, prefix, *rest)


def _pre_hook(model):
    model.head.register_load_state_dict_pre_hook(lambda _, state, at, *__: _doubled(state, at))


def _post_hook(model):
    def hook(module, keys):
        module.weight.data.mul_(2)

    model.head.register_load_state_dict_post_hook(hook)


def _method_of_the_class(model):
    model.head.__class__ = type("Head", (nn.Linear,), {"_load_from_state_dict": _load_doubled})


def _method_of_the_object(model):
    model.head._load_from_state_dict = types.MethodType(_load_doubled, model.head)


def _method_of_the_root(model):
    class Root(Net):
        def load_state_dict(self, state, **options):
            _doubled(state := dict(state), "head.")
            return super().load_state_dict(state, **options)

    model.__class__ = Root


def _parameter_class(model):
    class Doubling(nn.Parameter):
        def copy_(self, other):
            return super().copy_(other * 2)

    model.head.weight = Doubling(model.head.weight.data)


def _nothing(model):
    model.bfloat16()


@pytest.fixture
def saved(tmp_path):
    save_file(state := Net().state_dict(), tmp_path / "model.safetensors")
    return tmp_path, state


@pytest.mark.parametrize(
    "change",
    [
        _nothing,
        _pre_hook,
        _post_hook,
        _method_of_the_class,
        _method_of_the_object,
        _method_of_the_root,
        _parameter_class,
    ],
)
def test_the_values_are_those_of_load_state_dict(saved, change):
    def build():
        change(model := Net())
        return model

    folder, state = saved
    (eager := build()).load_state_dict(state)
    assert change is _nothing or torch.equal(eager.head.weight, state["head.weight"] * 2)
    late, early = shardinit.defer(build), shardinit.load(shardinit.defer(build), folder)
    shardinit.materialize(late, checkpoint=folder)
    shardinit.materialize(early)
    assert model_bytes(late) == model_bytes(early) == model_bytes(eager)


def test_a_plain_model_is_spared_torchs_quadratic_walk_also_when_sharded(saved, monkeypatch):
    monkeypatch.delattr(hooks, "_load_into_placeholders")
    folder, state = saved
    with fake_rank(1, 2):
        model = shardinit.shard(shardinit.defer(Net))
        shardinit.materialize(model, checkpoint=folder)
        assert torch.equal(model.head.weight.to_local(), state["head.weight"][6:])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_beside_one_with_a_loader_of_its_own(tmp_path):
    def build():
        return nn.Sequential(needs_jit().script(nn.Linear(3, 2)), nn.BatchNorm1d(2))

    save_file((eager := build()).state_dict(), tmp_path / "model.safetensors")
    shardinit.materialize(model := shardinit.defer(build), checkpoint=tmp_path)
    assert model_bytes(model) == model_bytes(eager)
    assert torch.equal(model[0](torch.ones(3)), eager[0](torch.ones(3)))
