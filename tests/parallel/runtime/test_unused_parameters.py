"""Ranks that use different heads get the gradients of one process, or all raise."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers.distributed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardinit
from tests.parallel import models
from tests.support.bits import whole
from tests.support.ranks import run_ranks


class Layer(nn.Module):
    """Its alternatives are plain attributes, and no task uses the last."""

    def __init__(self, experts=False):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))
        self.experts = models.Stacked() if experts else None
        if experts:
            self.experts.spare = nn.Parameter(torch.ones(4, 2))

    def forward(self, x, task):
        if self.experts is not None:
            x = self.experts(x, torch.tensor([[0, 3]] * len(x)), x[:, :2]).tanh()
        return getattr(self, task)(x)


def tower():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


class Tasks(nn.Module):
    def __init__(self, experts=False):
        super().__init__()
        self.layers = nn.ModuleList(Layer(experts) for _ in range(2))
        self.heads = nn.ModuleDict({task: tower() for task in "abcd"})

    def forward(self, x, task):
        for layer in self.layers:
            x = layer(x, task)
        return self.heads[task](x)


class Multimodal(Tasks):
    """Without the tower, the first layer's input needs no gradient."""

    def __init__(self):
        super().__init__()
        self.vision_tower = tower()

    def forward(self, x, task):
        if task == "a":
            x = self.vision_tower(x)
        for layer in self.layers:
            x = layer(x, task)
        return x


class Overriding(Tasks, shardinit.FSDP2Mixin):
    def _fully_shard(self, fsdp2_kwargs, fsdp2_config):
        for module in (*self.layers, self):
            fully_shard(module, **fsdp2_kwargs)


class OwnUnits(Tasks):
    """The user shards its layers, and `shard` the rest."""


EXPERTS = {"moe_modules": "Stacked", "expert_parallel_size": 2}
NO_SYNC = FSDPModule.set_requires_gradient_sync
CASES = {
    "default": (Tasks, {}, None),
    "tower": (Multimodal, {}, None),
    "no sync": (Tasks, {"recompute_modules": "Layer"}, NO_SYNC),
    "no sync in bf16": (Tasks, {"param_dtype": "bf16", "reduce_dtype": "fp32"}, NO_SYNC),
    "hsdp": (Tasks, {"sharding_size": 1}, FSDPModule.set_requires_all_reduce),
    "ignored": (Tasks, {"ignored_modules": ["heads", "layers.0.d"]}, NO_SYNC),
    "offloaded": (Tasks, {"offload_to_cpu": True}, None),
    "experts": (partial(Tasks, experts=True), EXPERTS, None),
    "own units": (OwnUnits, {}, NO_SYNC),
    "mixin": (Overriding, {}, None),
}
STEPS = [["ab", "bb"], ["cc", "ca"], ["bb"]]  # for each microbatch, the task of each rank


def loss(model, task, rank):
    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(rank))
    return model(x, task).float().square().mean()


def built(build, config):
    model = shardinit.defer(build)
    if dist.is_initialized() and isinstance(model, shardinit.FSDP2Mixin):
        model.fully_shard(seed=0)
        return model
    if dist.is_initialized() and isinstance(model, OwnUnits):
        for layer in model.layers:
            fully_shard(layer)
    shardinit.materialize(
        shardinit.shard(model, config) if dist.is_initialized() else model, seed=0
    )
    return model


def gradients(name, ranks):
    build, config, set_sync = CASES[name]
    return gradients_of(built(build, config), ranks, set_sync)


def gradients_of(model, ranks, set_sync=None):
    seen = []
    for step in STEPS:
        for index, tasks in enumerate(step, 1):
            if set_sync and dist.is_initialized():
                set_sync(model, index == len(step))
            (sum(loss(model, tasks[rank], rank) for rank in ranks) / len(ranks)).backward()
        seen.append({n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None})
        model.zero_grad()
    return seen


def hooked_gradients(ranks):
    """As an optimiser that steps in backward sees them. There are two forwards."""
    model, seen = built(Tasks, {}), []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(lambda _, name=name: seen.append(name))
    sum(loss(model, "ab"[rank], rank) for rank in ranks * 2).backward()
    return sorted(seen)


def _errors_for_units_that_differ():
    errors = []
    for config in ({}, {"sharding_size": 1}):  # the second gathers nothing
        model = built(Tasks, config | {"sub_modules_to_wrap": "heads.{*}"})
        with pytest.raises(RuntimeError) as caught:
            loss(model, "ab"[dist.get_rank()], 0).backward()
        errors.append(str(caught.value))
    return errors


def library_gradients(ranks):
    """Under transformers' own FSDP plan, each rank takes another branch of every layer."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=8, num_hidden_layers=2, **sizes)

    def build():
        model = transformers.LlamaForCausalLM(config)
        for layer in model.model.layers:
            layer.mlp.down_proj = Layer()
            layer.mlp.down_proj.register_forward_pre_hook(lambda _, args: (*args, task))
        return model

    model = shardinit.defer(build)
    if dist.is_initialized():
        shardinit.shard(model, transformers.distributed.DistributedConfig(fsdp_size=2))
    shardinit.materialize(model, seed=0)
    for rank in ranks:
        task, tokens = "ab"[rank], torch.arange(4).add(rank).view(1, 4)
        (model(tokens, labels=tokens).loss / len(ranks)).backward()
    return {n: whole(p.grad) for n, p in model.named_parameters() if p.grad is not None}


def _on_two_ranks():
    ranks = [dist.get_rank()]
    results = {name: gradients(name, ranks) for name in CASES}
    results["library"] = library_gradients(ranks)
    return results | {"hooks": hooked_gradients(ranks), "errors": _errors_for_units_that_differ()}


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(2, _on_two_ranks, timeout=100)


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_one_process_and_none_where_no_rank_had_one(by_rank, name):
    expected = gradients(name, [0, 1])
    assert [name for name in expected[2] if "layers.0." in name and name.endswith("weight")] == [
        "layers.0.b.weight"
    ]
    close = {"atol": 0.01, "rtol": 0.05} if "bf16" in name else {}
    for results in by_rank:
        torch.testing.assert_close(results[name], expected, **close)


def test_the_units_of_a_library_get_those_gradients_too(by_rank):
    expected = library_gradients([0, 1])
    for results in by_rank:
        torch.testing.assert_close(results["library"], expected, rtol=1e-4, atol=1e-9)


def test_gradient_hooks_run_once_and_only_for_what_some_rank_used(by_rank):
    assert [results["hooks"] for results in by_rank] == [hooked_gradients([0, 1])] * 2


def test_listed_units_that_ranks_call_differently_raise(by_rank):
    for results in by_rank:
        assert all("called different FSDP2 units" in error for error in results["errors"])


def _on_four_ranks():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model, ranks = shardinit.defer(Tasks), [mesh["dp"].get_local_rank()]
    for layer in model.layers:
        plan = {task: ColwiseParallel(output_layouts=Replicate()) for task in "abcd"}
        parallelize_module(layer, mesh["tp"], plan)
    shardinit.materialize(shardinit.shard(model, mesh=mesh["dp"]), seed=0)
    hsdp = built(partial(Tasks, experts=True), EXPERTS | {"sharding_size": 2})
    return (
        gradients_of(model, ranks, NO_SYNC),
        gradients_of(hsdp, ranks, FSDPModule.set_requires_all_reduce),
    )


@pytest.mark.sweep
def test_tensor_parallelism_and_replicas_that_use_different_heads():
    expected = gradients("default", [0, 1]), gradients("experts", [0, 1])
    for results in run_ranks(4, _on_four_ranks):
        torch.testing.assert_close(results, expected)
