"""What a constructor sees while it is recorded, what is refused, and what is left afterwards."""

import contextlib
import functools
import re
import threading

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrize

import shardinit
from shardinit import RecordingError
from shardinit.deferred import is_deferred
from tests.deferred.constructors import holding
from tests.support.bits import model_bytes
from tests.support.eager import materialized
from tests.support.models import Net
from tests.support.ranks import fake_rank

OUTSIDE = torch.zeros(3)

REFUSED = [
    lambda: torch.randn(3)[0].item(),
    lambda: torch.randn(3).tolist(),
    lambda: torch.randn(3).numpy(),
    lambda: bool(torch.rand(()) > 0.5),
    lambda: torch.randn(9).nonzero(),
    lambda: torch.arange(9)[torch.rand(9) > 0.5],
    lambda: torch.zeros(int(torch.randint(5, ()))),
    lambda: torch.empty(3).sum().item(),
    lambda: OUTSIDE.normal_(),
    lambda: OUTSIDE.copy_(torch.randn(3)),
]


@pytest.mark.parametrize("action", REFUSED, ids=lambda f: f"line{f.__code__.co_firstlineno}")
def test_what_cannot_be_replayed_raises_with_the_users_line(action):
    line = re.escape(f"{__file__}:{action.__code__.co_firstlineno}: ")
    with pytest.raises(RecordingError, match=line):
        shardinit.defer(lambda: (action(), Net())[1])
    assert not OUTSIDE.any()


def test_a_refusal_that_the_constructor_swallows_still_raises():
    def build():
        with contextlib.suppress(Exception):
            torch.randn(()).item()
        return Net()

    with pytest.raises(RecordingError, match=r"item\(\) needs random values"):
        shardinit.defer(build)


def test_a_right_inverse_with_no_meta_kernel_is_not_skipped():
    class Triangular(nn.Module):
        def forward(self, x):
            return x

        def right_inverse(self, x):
            return torch.geqrf(x)[0].triu()

    def build():
        return parametrize.register_parametrization(nn.Linear(5, 5), "weight", Triangular())

    assert not materialized(build).weight.tril(-1).any()


def _closure(tensor):
    return lambda x: x @ tensor


@pytest.mark.parametrize(
    "hide",
    [
        lambda: _closure(torch.randn(4, 4)),
        lambda: _closure(torch.zeros(2**27)),
        lambda: functools.partial(torch.mm, torch.rand(4, 4)),
    ],
)
def test_a_tensor_that_would_stay_on_meta_is_refused(hide):
    def build():
        model = Net()
        model.head.extra = hide()
        return model

    model = shardinit.defer(build)
    with pytest.raises(RecordingError, match=r"held by head\.extra, as in"):
        shardinit.materialize(model, seed=0)
    del model.head.extra
    shardinit.materialize(model, seed=0)


def test_a_module_in_a_plain_list_gets_its_values():
    def build():
        model = Net()
        model.teacher, model.head.parent = (
            [nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4))],
            [model],
        )
        return model

    model = shardinit.defer(build)
    shardinit.materialize(model.head, seed=0)
    shardinit.materialize(model, seed=0)
    norm, linear = model.teacher[0]
    assert norm.running_var.tolist() == [1] * 4
    key = shardinit.Key(0, "teacher.0.1.bias")
    assert torch.equal(linear.bias, shardinit.init.uniform_(torch.empty(4), -0.5, 0.5, key=key))


def test_a_tensor_on_a_parameter_is_refused():
    def build():
        model = Net()
        model.head.weight.scale = torch.rand(2)
        return model

    with pytest.raises(RecordingError, match=r"held by head\._parameters"):
        materialized(build)


def test_a_closure_may_hold_a_constant_or_a_parameter():
    def build():
        model = Net()
        model.steps_of = [_closure(torch.eye(11)), _closure(model.head.weight)]
        return model

    model = materialized(build)
    assert torch.equal(model.steps_of[1](model.steps_of[0](torch.eye(11))), model.head.weight)


def test_sharding_inside_defer_is_refused():
    with fake_rank(0, 2), pytest.raises(RecordingError, match="shard it afterwards"):
        shardinit.defer(lambda: fully_shard(Net()))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (Net(), TypeError, r"not defer\(Model\(config\)\)"),
        (lambda: torch.ones(1), TypeError, "must return a torch.nn.Module"),
        (lambda: nn.LazyLinear(3), RecordingError, "weight is lazy"),
        (lambda: shardinit.materialize(Net(), seed=0), RecordingError, "inside defer"),
        (lambda: holding(torch.ones(2) + torch.ones(3)), RuntimeError, "broadcast|must match"),
        (lambda: holding(torch.empty(2).normal_(std=-1)), (ValueError, RuntimeError), "std"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(build, error, message):
    with pytest.raises(error, match=message):
        shardinit.defer(build)


def test_known_values_can_be_read():
    seen = []

    def build():
        rates = torch.linspace(0, 0.1, 4)
        seen.append((rates[2].item(), rates.tolist(), bool(rates.any()), f"{rates[1]:.3f}"))
        seen.append((rates.device, rates.is_meta, rates.numpy().tolist()))
        return Net()

    build()
    shardinit.defer(build)
    assert seen[2:] == seen[:2]


def test_nothing_is_allocated():
    model = shardinit.defer(nn.Linear, 2**20, 2**20)  # 4 TiB
    assert model.weight.is_meta


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_callers_context_changes_nothing(context):
    with context():
        model = materialized(Net)
    assert model_bytes(model) == model_bytes(materialized(Net))
    assert model(torch.arange(3)).requires_grad


def test_the_default_dtype_counts_when_recording():
    torch.set_default_dtype(torch.bfloat16)
    try:
        model, eager = shardinit.defer(lambda: holding(torch.arange(9) / 7)), torch.arange(9) / 7
    finally:
        torch.set_default_dtype(torch.float32)
    shardinit.materialize(model)
    assert model_bytes(model) == model_bytes(holding(eager))


def test_a_cache_filled_while_recording_holds_real_values():
    table = functools.cache(lambda: torch.arange(4.0) * 2)
    model = materialized(lambda: holding(table() + 1))
    assert table().tolist() == [0, 2, 4, 6]
    assert model.w.tolist() == [1, 3, 5, 7]


def test_a_cached_tensor_can_be_part_of_two_models():
    table = functools.cache(lambda: torch.arange(4.0) * 2)

    def build():
        module = nn.Module()
        module.register_buffer("w", table())
        return module

    models = [shardinit.defer(build) for _ in range(2)]
    for model in models:
        shardinit.materialize(model)
        assert model.w.tolist() == [0, 2, 4, 6]


def test_patches_are_undone_after_an_exception():
    before = dict(vars(nn.init))
    with pytest.raises(ZeroDivisionError):
        shardinit.defer(lambda: (Net(), 1 / 0))
    assert vars(nn.init) == before
    assert not Net().head.weight.is_meta


def test_other_threads_are_not_affected():
    def eager():
        return nn.init.trunc_normal_(torch.empty(9), generator=torch.Generator().manual_seed(0))

    found = []

    def build():
        thread = threading.Thread(target=lambda: found.extend([eager(), materialized(Net)]))
        thread.start()
        thread.join()
        return Net()

    model = materialized(build)
    assert torch.equal(found[0], eager())
    assert model_bytes(model) == model_bytes(found[1])


def test_a_recipe_may_be_thousands_of_steps_deep():
    def build():
        w = torch.randn(9).mul_(0)
        for _ in range(1500):
            w += 1
        return holding(w)

    assert (materialized(build).w == 1500).all()


def test_a_module_is_deferred_from_defer_until_materialize():
    model = shardinit.defer(lambda: nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)))
    assert [is_deferred(part) for part in (model, *model)] == [True, True, False, True]
    shardinit.materialize(model[0], seed=0)
    assert [is_deferred(part) for part in (model, *model)] == [True, False, False, True]
    shardinit.materialize(model, seed=0)
    assert not is_deferred(model)
    assert not is_deferred(nn.Linear(2, 2, device="meta"))
    assert shardinit.defer(lambda: (layer := nn.Linear(2, 2), is_deferred(layer)))[1]
