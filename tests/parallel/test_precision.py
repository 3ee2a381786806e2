"""Parameters that a model's class keeps in float32 are not cast to `param_dtype`."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardinit
from shardinit.parallel import precision
from tests.parallel import models
from tests.parallel.training import batch
from tests.support.bits import whole
from tests.support.ranks import fake_rank, run_ranks

KEPT = ("gate", "decay", "head", "tower")
CONFIGS = {
    "plain": {},
    "aligned": {"align_fsdp_param_groups": True, "recompute_modules": "layers.{*}"},
    "ignored": {"ignored_modules": "layers.0"},
}


def kept_names(model, dtype):
    return [name for name, _ in model.named_parameters() if set(name.split(".")) & {*KEPT}]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate = nn.Linear(8, 8), nn.Linear(8, 2)
        self.decay = nn.Parameter(torch.rand(8))

    def forward(self, x):
        scores = self.gate(x.float()).softmax(-1)  # fails with a weight in bfloat16
        return self.up(x) * (scores[..., :1] * (self.decay @ x.float().mT)[..., None]).to(x.dtype)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(models.VOCAB, 8)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.tower = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.head = nn.Linear(8, models.VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return F.cross_entropy(self.head(self.tower(x.float())).flatten(0, 1), tokens.flatten())


class MixedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.decay = (nn.Parameter(torch.rand(2, 5, 5)) for _ in range(2))

    def forward(self, x, index, weights):
        assert (self.up.dtype, self.decay.dtype) == (torch.bfloat16, torch.float32)
        return ((self.up[index].float() * self.decay[index].square()).sum(1) @ x[..., None])[..., 0]


class MixedMoe(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = MixedExperts()

    def forward(self, tokens):
        return self.experts(tokens / 31, tokens[:, :1] % 2, torch.ones(len(tokens), 1)).mean()


def _gradients(config, build=Model):
    model = shardinit.shard(shardinit.defer(build), config | {"param_dtype": "bf16"})
    shardinit.materialize(model, seed=0)
    model(batch(0, dist.get_rank(), 2)).backward()
    return {n: (whole(p.grad), p.placements) for n, p in model.named_parameters()}


def _on_two_ranks():
    precision.FLOAT32_FINDERS.append(kept_names)
    precision.MIN_UNIT_NUMEL = 200  # only the head is large
    dense = {name: _gradients(own | {"reduce_dtype": "fp32"}) for name, own in CONFIGS.items()}
    experts = _gradients({"moe_modules": "experts", "expert_parallel_size": 2}, MixedMoe)
    return {"dense": dense, "experts": experts}


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(2, _on_two_ranks)


def test_gradients_are_those_of_a_model_in_two_dtypes(by_rank):
    model = shardinit.defer(Model)
    shardinit.materialize(model, seed=0)
    for module in (model.embed, *(layer.up for layer in model.layers)):
        module.bfloat16()
    halves = [torch.autograd.grad(model(batch(0, r, 2)), model.parameters()) for r in range(2)]
    names = [name for name, _ in model.named_parameters()]
    expected = {n: (a.float() + b.float()) / 2 for n, a, b in zip(names, *halves, strict=True)}
    for name, seen in by_rank[0]["dense"].items():
        torch.testing.assert_close({n: grad for n, (grad, _) in seen.items()}, expected)
        assert seen["head.weight"][1] == seen["tower.0.weight"][1] == (Shard(0),)
        assert seen["layers.1.decay"][1] == (Replicate(),)
        assert seen["layers.1.gate.weight"][1] == (Shard(0) if name == "aligned" else Replicate(),)


def test_split_experts_keep_their_float32_weights(by_rank):
    model = shardinit.defer(MixedMoe)
    shardinit.materialize(model, seed=0)
    model.experts.up.data = model.experts.up.data.bfloat16()
    halves = [torch.autograd.grad(model(batch(0, r, 2)), model.parameters()) for r in range(2)]
    up, decay = ((a.float() + b.float()) / 2 for a, b in zip(*halves, strict=True))
    seen = by_rank[0]["experts"]
    torch.testing.assert_close(seen["experts.decay"][0], decay)
    torch.testing.assert_close(seen["experts.up"][0], up, atol=0.01, rtol=0.02)


def test_transformers_routers_stay_in_float32():
    def build():
        sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "moe_intermediate_size": 8, "v_head_dim": 8}
        routing = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
        return models.Causal("deepseek_v3", first_k_dense_replace=1, **sizes, **routing)

    with fake_rank(0, 1):
        model = shardinit.shard(shardinit.defer(build), {"param_dtype": "bf16"})
        shardinit.materialize(model, seed=0)
        seen, mlp = [], model.lm.model.layers[1].mlp
        for module in (mlp.gate, mlp.shared_experts.gate_proj):
            module.register_forward_hook(lambda module, *_: seen.append(module.weight.dtype))
        model(batch(0)).backward()
    assert seen == [torch.float32, torch.bfloat16]
    assert mlp.gate.weight.grad.any()
