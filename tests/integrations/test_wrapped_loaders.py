"""A loader that another program has wrapped is still deferred, or else refused."""

import functools
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import shardinit
from shardinit import turns
from tests.support.bits import model_bytes
from tests.support.models import llama


def closure(original):
    return lambda *args, **kwargs: original(*args, **kwargs)


def with_a_global(original):
    return eval("lambda *args, **kwargs: original(*args, **kwargs)", {"original": original})


def hiding(original):
    kept = SimpleNamespace(original=original)
    return lambda *args, **kwargs: kept.original(*args, **kwargs)


def hiding_with_wraps(original):
    return functools.wraps(original)(hiding(original))


class Instance:
    def __init__(self, original):
        self.original = original

    def __call__(self, *args, **kwargs):
        return self.original(*args, **kwargs)


OPEN = [closure, with_a_global, functools.partial, hiding_with_wraps, lambda f: closure(closure(f))]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    (model := llama()).save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return model, path


def wrap_method(monkeypatch, name, wrap):
    method = vars(transformers.PreTrainedModel)[name]
    monkeypatch.setattr(transformers.PreTrainedModel, name, type(method)(wrap(method.__func__)))


@pytest.mark.parametrize("wrap", OPEN)
def test_transformers_reads_nothing_inside_wrappers(wrap, saved, monkeypatch):
    model, path = saved
    wrap_method(monkeypatch, "_load_pretrained_model", wrap)
    deferred = shardinit.defer(type(model).from_pretrained, path)
    assert set(shardinit.materialize(deferred).loaded) == set(dict(model.named_parameters()))
    assert model_bytes(deferred) == model_bytes(model)


@pytest.mark.parametrize("wrap", [hiding, Instance])
def test_a_wrapper_that_hides_the_signature_is_refused(wrap, saved, monkeypatch):
    wrap_method(monkeypatch, "_load_pretrained_model", wrap)
    with pytest.raises(shardinit.RecordingError, match=r"functools\.wraps"):
        shardinit.defer(type(saved[0]).from_pretrained, saved[1])


def test_a_wrapper_is_gated_through_an_earlier_reference(saved, monkeypatch):
    wrap_method(monkeypatch, "from_pretrained", hiding)
    with pytest.raises(shardinit.RecordingError, match="device_map"):
        shardinit.defer(type(saved[0]).from_pretrained, saved[1], device_map="cpu")


@pytest.mark.parametrize("wrap", [*OPEN, hiding, Instance])
def test_a_wrapped_load_file_reads_nothing(wrap, tmp_path, monkeypatch):
    save_file({"weight": torch.ones(600, 600)}, tmp_path / "weights")
    monkeypatch.setattr(safetensors.torch, "load_file", wrap(load_file))

    def build():
        model = nn.Module()
        model.wrapped = nn.Parameter(safetensors.torch.load_file(tmp_path / "weights")["weight"])
        if wrap in OPEN:
            model.direct = nn.Parameter(load_file(tmp_path / "weights")["weight"])
        return model

    model = shardinit.defer(build)
    assert set(shardinit.materialize(model).loaded) == set(model.state_dict())
    assert not safetensors.torch.load_file(tmp_path / "weights")["weight"].is_meta


@pytest.mark.parametrize("wrap", [closure, hiding])
def test_a_wrapped_context_manager_still_runs_alone(wrap, monkeypatch):
    from transformers import initialization

    monkeypatch.setattr(initialization, "no_init_weights", wrap(initialization.no_init_weights))

    def build():
        with initialization.no_init_weights():
            assert [turn.is_alone for turn in turns._TURNS] == [True]
        assert [turn.is_alone for turn in turns._TURNS] == [False]
        return nn.Linear(2, 2)

    shardinit.defer(build)
