"""Where `materialize` puts each tensor on a GPU, and which values may depend on that."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import shardinit
from tests.support.bits import model_bytes
from tests.support.eager import materialized
from tests.support.gpus import run_gpu_ranks


def with_attributes():
    model = nn.Linear(4, 4)
    model.mask = torch.ones(4)
    model.lengths = torch.tensor([3, 2], device="cpu")
    model.scheduler = SimpleNamespace(betas=torch.linspace(0, 1, 5))
    return model


@pytest.mark.gpu
def test_attributes_that_belong_on_the_cpu_stay_there():
    model = materialized(with_attributes, device="cuda")
    tensors = model.weight, model.mask, model.lengths, model.scheduler.betas
    assert [tensor.device.type for tensor in tensors] == ["cuda", "cuda", "cpu", "cpu"]


def stepped(size):
    return nn.ParameterDict({"log": (torch.rand(size) / 3 + 1).log(), "plain": torch.rand(size)})


@pytest.mark.gpu
def test_steps_on_a_small_tensor_have_the_bits_of_the_cpu():
    on_gpu, on_cpu = (materialized(lambda: stepped(2**16), device=d) for d in ("cuda", "cpu"))
    assert model_bytes(on_gpu) == model_bytes(on_cpu)


@pytest.mark.parametrize(("size", "expected"), [(2**16, []), (2**16 + 1, ["log"])])
def test_the_report_names_what_depends_on_the_device(size, expected):
    report = shardinit.materialize(shardinit.defer(stepped, size), seed=0)
    assert [entry.name for entry in report.entries if entry.device_dependent] == expected
    assert str(report).count("device-dependent") == len(expected)


def _offloaded_then_with_a_buffer():
    model = shardinit.defer(lambda: nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)))
    shardinit.materialize(shardinit.shard(model, {"offload_to_cpu": True}), seed=0, device="cpu")
    model(torch.ones(3, 6, device="cuda")).sum().backward()
    places = [model[0].weight.to_local().device.type, model[1].running_mean.device.type]

    model = nn.Sequential(nn.Linear(4, 4, bias=False, device="meta"))
    model.register_buffer("scale", torch.zeros(4, device="cuda"))
    shardinit.shard(model)
    shardinit.materialize(model, seed=0, init=lambda m: m[0].weight.normal_().mul_(m.scale))
    return places, bool(model[0].weight.to_local().cpu().any())


@pytest.mark.gpu
def test_offload_and_an_init_that_reads_a_buffer_on_the_device():
    assert run_gpu_ranks(1, _offloaded_then_with_a_buffer) == [(["cpu", "cuda"], False)]
