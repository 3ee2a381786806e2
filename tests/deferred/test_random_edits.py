"""Random edits outside `defer`, sharded or not: each model gets the eager result, or an error."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import shardinit
from tests.support.bits import bytes_of, tensors_of
from tests.support.ranks import run_ranks

NAMES = ["0.weight", "0.bias", "1.weight", "1.running_var", "2.weight", "2.bias"]
HANDLES = [
    lambda model, name: _tensor(model, name),
    lambda model, name: _tensor(model, name).data,
    lambda model, name: _tensor(model, name).detach().data,
    lambda model, name: model.state_dict()[name],
    lambda model, name: model.state_dict()[name].data,
]
VIEWS = [
    lambda t: t,
    lambda t: t[1:3],
    lambda t: t[0].data,
    lambda t: torch.narrow(t, -1, 1, 2).data,
    lambda t: t.view(-1)[::3],
    lambda t: t.t().data,
    lambda t: t.unbind()[2],
]
WRITES = [
    lambda t, other: t.zero_(),
    lambda t, other: t.mul_(2),
    lambda t, other: t.__isub__(1),
    lambda t, other: t.__setitem__(..., 3),
    lambda t, other: t.clamp_(max=0.25),
    lambda t, other: t.copy_(torch.arange(t.numel()).view(t.shape)),
    lambda t, other: t.copy_(t * 0.5),
    lambda t, other: t.add_(other.flatten()[-1].clone()),
    lambda t, other: torch._foreach_mul_([t], -1),
    lambda t, other: torch.abs(t, out=t),
    lambda t, other: nn.init.constant_(t, 5),
    lambda t, other: ThreadPoolExecutor(1).submit(t.data.fill_, 4).result(),
    lambda t, other: t.normal_(),
    lambda t, other: nn.init.trunc_normal_(t),
]
CONVERSIONS = [torch.neg, torch.clone, lambda t: t.double(), lambda t: (t * 0.5).double()]


def _build():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def _tensor(model, name):
    index, attribute = name.split(".")
    return getattr(model[int(index)], attribute)


def _write(model, pick):
    view = pick(VIEWS)(pick(HANDLES)(model, pick(NAMES)))
    other = _tensor(model, pick(NAMES)).detach()
    with pick([torch.no_grad, torch.inference_mode])():
        pick(WRITES)(view, other)
    return model


def _set_data(model, pick):
    tensor = _tensor(model, pick(NAMES))
    tensor.data = pick(CONVERSIONS)(tensor.data)
    return model


def _negate_data(model, pick):
    tensor = _tensor(model, pick(NAMES))
    tensor.data = -tensor.data
    return model


def _convert(model, pick):
    pick([model, model[2]])._apply(pick([torch.neg, torch.clone]))
    return model


def _tie(model, pick):
    pick([setattr, lambda m, k, v: m._parameters.__setitem__(k, v)])(
        model[2], "bias", pick([model[0].bias, model[1].weight])
    )
    return model


def _replace(model, pick):
    model[2].weight = nn.Parameter(pick(CONVERSIONS)(model[0].weight.data))
    return model


def _copy(model, pick):
    return pick([copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])(model)


ANY_TIME = [_write, _write, _write, _negate_data, _convert, lambda model, pick: model.double()]
BEFORE_SHARDING = [*ANY_TIME, _set_data, _tie, _replace, _copy]


def _edited(model, seed, shard):
    pick = random.Random(seed).choice
    for _ in range(2):
        model = pick(BEFORE_SHARDING)(model, pick)
    model = shard(model.double() if any(p.itemsize == 8 for p in model.parameters()) else model)
    for _ in range(2):
        model = pick(ANY_TIME)(model, pick)
    return model


def _outcome(seed, shard):
    eager = shardinit.defer(_build)
    shardinit.materialize(eager, seed=0)
    eager = _edited(eager, seed, lambda model: model)
    try:
        model = _edited(shardinit.defer(_build), seed, shard)
        shardinit.materialize(model, seed=0)
    except shardinit.RecordingError:
        return "refused"
    except RuntimeError as error:  # torch's own, for an op that DTensors do not have
        torchs = ("Sharding propagation failed", "DTensor", "version_counter for inference tensor")
        if not any(words in str(error) for words in torchs):
            raise
        return "refused"
    for (name, ours), theirs in zip(
        tensors_of(model).items(), tensors_of(eager).values(), strict=True
    ):
        assert type(ours) in (DTensor, type(theirs)), (seed, name)
        assert (ours.dtype, bytes_of(ours)) == (theirs.dtype, bytes_of(theirs)), (seed, name)
    return "applied"


def test_random_edits_are_applied_or_refused():
    outcomes = [_outcome(seed, lambda model: model) for seed in range(150)]
    assert outcomes.count("applied") > 100


def _sharded_outcomes():
    return [_outcome(seed, fully_shard) for seed in range(150, 190)]


def test_random_edits_around_sharding_are_applied_or_refused():
    first, second = run_ranks(2, _sharded_outcomes)
    assert first == second
    assert first.count("applied") > 20
