"""`materialize` in one process: its arguments, what it keeps, and its report."""

import io
import sys

import pytest
import torch
from torch import nn

import shardinit
from shardinit import ConfigError, Key, RecordingError, UninitializedError, init
from tests.deferred.constructors import holding
from tests.support.bits import model_bytes, same_bits
from tests.support.eager import materialized
from tests.support.models import Net, llama


def is_deferred(model):
    return all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_seeds_differ_and_repeat():
    first, again, other = (model_bytes(materialized(Net, seed)) for seed in (1, 1, 2))
    assert first == again
    assert [name for name in first if first[name] == other[name]] == ["steps"]


def test_a_seed_is_needed_only_for_draws():
    shardinit.materialize(shardinit.defer(nn.LayerNorm, 4))
    with pytest.raises(ValueError, match=r"seed is required, since embed\.weight is random"):
        shardinit.materialize(shardinit.defer(Net))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seed": 1.5}, TypeError, "seed"),
        ({"seed": "0"}, TypeError, "seed"),
        ({"device": "meta"}, ValueError, "device"),
        ({"init": "zeros"}, TypeError, "init must"),
        ({"max_scratch_bytes": -1}, ValueError, "max_scratch_bytes"),
        ({"allow_missing": ["head"]}, ValueError, "checkpoint="),
        ({"rules": ["head"]}, TypeError, "rules must"),
        ({"rules": {"head": 3}}, TypeError, r"rules\['head'\]"),
        ({"rules": {"haed.weight": "zeros_"}}, ConfigError, "Did you mean 'head.weight'"),
        ({"rules": {"layers.{0-2}": "zeros_"}}, ConfigError, r"layers\.2"),
        ({"rules": {"head": "__import__('os')"}}, ConfigError, "__import__"),
        ({"rules": {"head": lambda t: t[0].zero_()}}, UninitializedError, "rows 1-10"),
        ({"rules": {"head": torch.zeros_like}}, UninitializedError, "in place"),
        ({"rules": {"head": lambda t: t.mul_(2)}}, UninitializedError, "head.weight"),
        ({"rules": {"layers.0": "xavier_normal_"}}, ValueError, "dim"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(options, error, message):
    model = shardinit.defer(Net)
    with pytest.raises(error, match=message):
        shardinit.materialize(model, **{"seed": 0} | options)
    assert is_deferred(model)
    shardinit.materialize(model, seed=0)
    assert model_bytes(model) == model_bytes(materialized(Net))


def test_parameters_keep_their_identity_hooks_and_attributes():
    model, calls = shardinit.defer(Net), []
    weight = model.head.weight
    weight.no_decay = True
    weight.register_hook(lambda grad: calls.append("grad"))
    weight.register_post_accumulate_grad_hook(lambda parameter: calls.append("accumulated"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    shardinit.materialize(model, seed=0)
    before = weight.detach().clone()
    model(torch.arange(3)).sum().backward()
    optimizer.step()
    assert model.head.weight is weight
    assert weight.no_decay
    assert calls == ["grad", "accumulated"]
    assert torch.equal(weight, before - weight.grad)


def test_a_second_call_changes_nothing():
    model = materialized(Net)
    before = model_bytes(model)
    assert shardinit.materialize(model, seed=1).entries == ()
    assert model_bytes(model) == before


def test_a_module_with_values_may_be_part_of_a_deferred_one():
    pretrained = nn.Linear(3, 3)
    before = model_bytes(pretrained)
    model = materialized(lambda: nn.Sequential(pretrained, nn.Linear(3, 3)))
    assert model_bytes(model[0]) == before


def test_a_recurrent_layer_runs_on_its_new_weights():
    model, eager = materialized(lambda: nn.LSTM(3, 4)), nn.LSTM(3, 4)
    eager.load_state_dict(model.state_dict())
    assert torch.equal(model(torch.ones(2, 3))[0], eager(torch.ones(2, 3))[0])


def test_every_unwritten_tensor_is_listed():
    def build():
        qkv = torch.empty(192, 8)
        qkv[:128].normal_()
        return holding({"bias": torch.empty(64), "qkv": qkv, "fine": torch.ones(1)})

    model = shardinit.defer(build)
    message = r"2 tensors .* bias \(all 64 elements\), qkv \(rows 128-191\)\.\n.*rules="
    with pytest.raises(UninitializedError, match=message):
        shardinit.materialize(model, seed=0)
    assert is_deferred(model)
    shardinit.materialize(model, rules={"bias": "nn.init.zeros_", "qkv": nn.init.ones_})
    assert model.qkv.all()


def test_the_first_rule_that_matches_wins():
    def twice(tensor):
        tensor.uniform_().mul_(2)

    rules = {
        "layers.0.weight": "nn.init.normal_,std=3",
        "layers.{*}.weight": twice,
        "Linear": lambda tensor: nn.init.constant_(tensor, 7),
    }
    model = materialized(Net, rules=rules)
    first = init.normal_(torch.empty(6, 6), std=3, key=Key(0, "layers.0.weight"))
    second = init.uniform_(torch.empty(6, 6), key=Key(0, "layers.1.weight")) * 2
    assert same_bits(model.layers[0].weight, first)
    assert same_bits(model.layers[1].weight, second)
    assert (model.layers[1].bias == 7).all()
    assert same_bits(model.embed.weight, materialized(Net).embed.weight)


def test_a_rule_for_either_name_of_a_tie_fills_it():
    model = materialized(llama, rules={"lm_head.weight": "ones_"})
    assert (model.model.embed_tokens.weight == 1).all()


def test_a_whole_tensor_step_past_the_limit_names_the_tensor_and_the_op():
    model = shardinit.defer(lambda: holding({"q": nn.init.orthogonal_(torch.empty(64, 64))}))
    with pytest.raises(RecordingError, match=r"q depends on .*qr.*test_materialize.*is 1,000"):
        shardinit.materialize(model, seed=0, max_scratch_bytes=1000)
    shardinit.materialize(model, seed=0)
    torch.testing.assert_close(model.q @ model.q.T, torch.eye(64))


def test_a_dead_step_costs_nothing():
    def build():
        return holding(nn.init.orthogonal_(torch.empty(64, 64)).normal_())

    assert materialized(build, max_scratch_bytes=0).w.std() > 0.9


def test_the_report_says_where_values_came_from():
    model = shardinit.defer(llama)
    report = shardinit.materialize(model, seed=0, rules={"model.norm": "zeros_"})
    assert report["model.norm.weight"].source == "rule"
    assert report["lm_head.weight"].names == ("model.embed_tokens.weight", "lm_head.weight")
    assert report.local_bytes == sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    line = next(line for line in str(report).splitlines() if "up_proj" in line)
    assert " ".join(line.split()) == (
        "model.layers.{*}.mlp.up_proj.weight (x2) [50, 32] constructor: normal(mean=0, std=0.02)"
    )


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "shown"),
    [(io.StringIO, None, False), (io.StringIO, True, True), (Terminal, False, False)],
)
def test_progress_can_be_forced_on_or_off(monkeypatch, stream, progress, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    materialized(Net, progress=progress)
    assert ("100%" in sys.stderr.getvalue()) == shown
