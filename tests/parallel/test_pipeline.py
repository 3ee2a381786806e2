"""Two pipeline stages of two ranks each, under torch's own schedule, train as one process."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import shardinit
from tests.parallel import models
from tests.parallel.training import (
    MAX_NORM,
    assert_same_training,
    batch,
    optimiser_for,
    train,
    train_alone,
)
from tests.support.bits import model_bytes, whole
from tests.support.ranks import run_ranks

CONFIGS = [
    {"moe_modules": "layers.{*}.experts", "expert_parallel_size": 2, "ignored_modules": "embed"},
    {"sharding_size": 1, "recompute_modules": "layers.{*}", "ignored_modules": "layers.1.norm"},
]


class Stages(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(models.VOCAB, models.WIDTH)
        self.layers = nn.ModuleDict({str(i): models.Block(models.Stacked) for i in range(2)})
        self.head = nn.Linear(models.WIDTH, models.VOCAB)

    def forward(self, x):
        x = x if self.embed is None else self.embed(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(x)


class FullTensorOp(Stages):
    def forward(self, tokens):
        return loss_of(super().forward(tokens), tokens)


def loss_of(logits, tokens):
    return F.cross_entropy(logits.flatten(0, 1), tokens.roll(1, 1).flatten())


def _train_a_stage():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    index, pipeline = mesh["pp"].get_local_rank(), mesh["pp"].get_group()
    model = shardinit.defer(Stages)
    del model.layers[str(1 - index)]
    setattr(model, ["head", "embed"][index], None)
    where = [{"mesh": mesh["dp"]}, {"process_group": mesh["dp"].get_group()}][index]
    shardinit.shard(model, CONFIGS[index], **where)
    shardinit.materialize(model, seed=0, process_group=dist.group.WORLD)
    initial, optimiser, norms = model_bytes(model), optimiser_for(model), []
    stage = PipelineStage(model, index, 2, torch.device("cpu"), group=pipeline)
    schedule = Schedule1F1B(stage, n_microbatches=2, loss_fn=loss_of)
    for step in range(3):
        tokens = batch(step, mesh["dp"].get_local_rank(), 2)
        schedule.step(target=tokens) if index else schedule.step(tokens)
        norm = shardinit.clip_grad_norm_(model.parameters(), MAX_NORM, pipeline_group=pipeline)
        norms.append(norm.item())
        optimiser.step()
        optimiser.zero_grad()
    return initial, norms, {name: whole(p) for name, p in model.named_parameters()}


def _in_a_group():
    """HSDP needs new groups, which ranks that are in unequal numbers of groups must find."""
    ours = dist.new_group([0, 1, 2, 3])
    dist.new_group([0, 1])
    config = CONFIGS[0] | {"sharding_size": 2, "reshard_local_experts": False}
    model = shardinit.shard(shardinit.defer(FullTensorOp), config, process_group=ours)
    shardinit.materialize(model, seed=0)
    return train(model, optimiser_for(model), range(3), dist.get_rank(), 4)


def _on_four_ranks():
    return _train_a_stage(), _in_a_group()


def test_stages_with_their_own_configs_and_groups():
    alone = shardinit.defer(FullTensorOp)
    shardinit.materialize(alone, seed=0)
    initial, expected = model_bytes(alone), train_alone(alone)
    stages, grouped = zip(*run_ranks(4, _on_four_ranks), strict=True)
    assert_same_training(grouped, expected)
    for first, last in [(stages[0], stages[2]), (stages[1], stages[3])]:
        assert first[0] | last[0] == initial
        torch.testing.assert_close(
            [first[1], last[1]], [expected["norms"]] * 2, atol=2e-5, rtol=2e-4
        )
        torch.testing.assert_close(first[2] | last[2], expected["parameters"], atol=2e-5, rtol=2e-4)
