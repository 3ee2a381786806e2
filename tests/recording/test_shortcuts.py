"""The quick ways to note common ops give the recipes of the general one."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import shardinit
from shardinit.deferred.values import recipe_for
from shardinit.recipe import direct_source
from shardinit.recording import dispatch_mode, function_mode
from shardinit.sources import stacks
from tests.support.bits import model_bytes
from tests.support.ranks import fake_rank

MAKERS = [
    lambda dtype: torch.empty(3, 4, dtype=dtype).uniform_(-1, 2),
    lambda dtype: torch.empty((3, 4), dtype=dtype, device=None).normal_(1, 2),
    lambda dtype: torch.empty([3, 0], dtype=dtype),
    lambda dtype: torch.empty((), dtype=dtype).fill_(1),
    lambda dtype: torch.empty(size=(2,), dtype=dtype).zero_(),
    lambda dtype: torch.empty(torch.tensor(2), 3, dtype=dtype).fill_(-0.0),
    lambda dtype: torch.empty(2, 3, dtype=dtype).t().fill_(True),
    lambda dtype: torch.empty(1, 2, 3, 4, dtype=dtype, memory_format=torch.channels_last).normal_(),
    lambda dtype: nn.init.uniform_(torch.empty(3, 4, dtype=dtype), -1, 0.3),
    lambda dtype: nn.init.normal_(torch.empty(3, 4, dtype=dtype), std=0.02),
    lambda dtype: nn.init.kaiming_uniform_(torch.empty(3, 7, 5, dtype=dtype), a=5**0.5),
    lambda dtype: nn.init.kaiming_uniform_(torch.empty(3, 7, dtype=dtype), nonlinearity="tanh"),
    lambda dtype: nn.init.kaiming_uniform_(torch.empty(3, 7, dtype=dtype), mode="fan_out"),
    lambda dtype: nn.init.ones_(torch.empty(3, dtype=dtype)),
    lambda dtype: nn.init.zeros_(torch.empty(3, 2, dtype=dtype)[1]),
    lambda dtype: torch.ones(5, dtype=dtype),
    lambda dtype: torch.empty(3, 4, dtype=dtype).normal_().t()[...],
    lambda dtype: torch.zeros(2, 3, dtype=dtype, device="cpu"),
    lambda dtype: torch.ones(2, dtype=torch.int64),
    lambda dtype: torch.zeros(2, dtype=dtype, requires_grad=True),
]


def _outcome(dtype):
    def build():
        model = nn.Module()
        for number, make in enumerate(MAKERS):
            model.register_buffer(f"b{number}", make(dtype))
        return model

    model = shardinit.defer(build)
    noted = [(recipe_for(b).digest(), b.stride(), b.requires_grad) for b in model.buffers()]
    shardinit.materialize(model, seed=0)
    return noted, model_bytes(model)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64, torch.complex64], ids=str)
def test_recipes_and_values_are_those_of_the_general_path(dtype, monkeypatch):
    quick = _outcome(dtype)
    monkeypatch.setattr(dispatch_mode, "SHORTCUTS", {})
    monkeypatch.setattr(function_mode, "FUNCTION_SHORTCUTS", {})
    assert _outcome(dtype) == quick


def _stacks(saved):
    a, b, c = parts = [saved[key] for key in "abc"]
    return {
        "whole": torch.stack(parts),
        "cast": torch.stack([part.bfloat16() for part in parts]),
        "repeated": torch.stack([a, c, a[...]]),
        "nested": torch.stack([torch.stack([a, b]), torch.stack([c, a])]),
        "joined": torch.cat([torch.stack(parts), torch.stack([c, b, a])], 1),
        "computed": torch.stack(parts).transpose(1, 2)[1:] * 2,
        "on_another_dim": torch.stack(parts, 1),
        "of_slices": torch.stack([a[1:], b[:-1]]),
        "of_two_dtypes": torch.stack([a, saved["d"], b]),
        "of_two_saved_dtypes": torch.stack([a, saved["d"].float()]),
        "rounded": torch.stack([a.bfloat16(), b.bfloat16()]).float(),
        "edited": torch.stack([a, b.clone().fill_diagonal_(3), c]),
    }


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_stacks_of_saved_tensors_have_eager_values(dim, tmp_path, monkeypatch):
    saved = {key: torch.randn(4, 6) for key in "abc"} | {"d": torch.randn(4, 6).half()}
    save_file(saved, path := tmp_path / "parts.safetensors")
    monkeypatch.setattr(stacks, "_MAX_READS", 2)

    def build():
        parts = nn.ParameterDict({key: torch.empty_like(value) for key, value in saved.items()})
        shardinit.load(parts.requires_grad_(False), path)
        return nn.ParameterDict(_stacks(parts))

    model = shardinit.defer(build)
    assert direct_source(recipe_for(model["whole"]).view).shape == (3, 4, 6)
    with fake_rank(1, 2):
        mesh = init_device_mesh("cpu", (2,))
        for name, parameter in model.items():
            model[name] = nn.Parameter(distribute_tensor(parameter, mesh, [Shard(dim)]))
        shardinit.materialize(model)
        for name, expected in _stacks(saved).items():
            found = model[name].to_local()
            assert found.dtype == expected.dtype, name
            assert torch.equal(found, expected.chunk(2, dim)[1]), name


def test_the_users_modes_still_see_empty():
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    def build():
        with Ops():
            return nn.Linear(2, 2, bias=False)

    shardinit.defer(build)
    assert seen.count(torch.ops.aten.empty.memory_format) == 1
    with Functions():
        shardinit.defer(nn.Linear, 2, 2, bias=False)
    assert seen.count(torch.empty) == 1
