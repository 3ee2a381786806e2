"""On real ranks, each with its own batch, every config starts and trains as one process."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.distributed as dist

import shardinit
from tests.parallel import models
from tests.parallel.models import Toy
from tests.parallel.training import assert_same_training, optimiser_for, train, train_alone
from tests.support.bits import model_bytes
from tests.support.ranks import run_ranks


@dataclass(frozen=True)
class Case:
    build: Callable
    config: dict
    ranks: int = 2
    accumulation: dict = field(default_factory=dict)
    optimiser: dict = field(default_factory=dict)
    tolerance: float = 2e-5


def experts(size, reshard=True, path="layers.{*}.experts", **more):
    return {
        "expert_parallel_size": size,
        "reshard_local_experts": reshard,
        "moe_modules": path,
    } | more


LAYERS, HF_EXPERTS = "layers.{*}", "lm.model.layers.{*}.mlp.experts"
IGNORED = {"ignored_modules": ["side", "layers.1.norm"]}
RECOMPUTE = {"recompute_modules": LAYERS}
REENTRANT = RECOMPUTE | {"use_reentrant": True}
PREFETCH = {"num_to_forward_prefetch": 2, "num_to_backward_prefetch": 1}
ALIGN = {"align_fsdp_param_groups": True}
EVERYTHING = experts(2, sharding_size=2, offload_to_cpu=True) | IGNORED | ALIGN | PREFETCH
MIXED = {"param_dtype": "bf16", "reduce_dtype": "fp32"}
moe = partial(Toy, models.Stacked)

CASES = {
    "fsdp": Case(Toy, {}, ranks=4),
    "hsdp": Case(Toy, {"sharding_size": 2}, ranks=4),
    "replicated": Case(Toy, {"sharding_size": 1}),
    "one rank": Case(models.odd, IGNORED, ranks=1),
    "root only": Case(Toy, {"sub_modules_to_wrap": []}),
    "nested units": Case(Toy, {"sub_modules_to_wrap": ["Block", "layers.{*}.up", "Toy", "head"]}),
    "no reshard": Case(Toy, {"reshard_after_forward": False}),
    "reshard to 2": Case(Toy, {"reshard_after_forward": 2}, ranks=4),
    "offload": Case(Toy, {"offload_to_cpu": True}),
    "prefetch and align": Case(Toy, PREFETCH | ALIGN),
    "ignored": Case(Toy, IGNORED),
    "ignored hsdp": Case(Toy, IGNORED | {"sharding_size": 2}, ranks=4, optimiser={"fused": True}),
    "ignored frozen": Case(partial(models.frozen, "side"), IGNORED),
    "ignored and used by one rank": Case(models.Sometimes, IGNORED),
    "ignored and recomputed": Case(Toy, IGNORED | {"recompute_modules": [LAYERS, "side"]}),
    "all ignored": Case(Toy, {"ignored_modules": "Toy"}),
    "recompute": Case(Toy, RECOMPUTE),
    "reentrant": Case(Toy, REENTRANT | IGNORED),
    "recompute behind frozen": Case(partial(models.frozen, "embed", "side"), RECOMPUTE),
    "reentrant behind frozen": Case(partial(models.frozen, "embed", "side"), REENTRANT),
    "scalars and two dtypes": Case(models.odd, RECOMPUTE),
    "not contiguous": Case(models.strided, {}),
    "tied": Case(models.tied, RECOMPUTE),
    "tied between units": Case(models.tied, {"sub_modules_to_wrap": ["embed", LAYERS, "head"]}),
    "tied and aligned": Case(models.tied, ALIGN),
    "tied to ignored": Case(models.tied, {"ignored_modules": "embed"}),
    **{
        f"ep {size} of {ranks}, reshard {reshard}": Case(moe, experts(size, reshard), ranks)
        for size, ranks in [(2, 2), (2, 4), (4, 4)]
        for reshard in (True, False)
    },
    "ep 1": Case(moe, experts(1)),
    "ep above the sharding size": Case(moe, experts(4, sharding_size=1), ranks=4),
    "ep and reshard to 2": Case(moe, experts(2, reshard_after_forward=2), ranks=4),
    "ep flattened": Case(partial(Toy, models.Flattened), experts(2), ranks=4),
    "ep undivided": Case(partial(Toy, models.Undivided), experts(2), ranks=4),
    "ep with shared parameters": Case(partial(Toy, models.Normed), experts(2) | RECOMPUTE),
    "ep with no token": Case(partial(Toy, models.Stacked, models.Starving), experts(2) | RECOMPUTE),
    "ep with no token to send": Case(
        partial(Toy, models.Stacked, models.Choosy), experts(4), ranks=4
    ),
    "ep_forward static": Case(partial(Toy, models.OwnStatic), experts(2)),
    "ep_forward method": Case(partial(Toy, models.OwnMethod), experts(2, False), ranks=4),
    "ep_forward group first": Case(partial(Toy, models.OwnGroupFirst), experts(2)),
    "everything": Case(
        moe, EVERYTHING | RECOMPUTE, ranks=4, accumulation={"micro": 2}, optimiser={"foreach": True}
    ),
    "no sync": Case(moe, experts(2) | IGNORED, accumulation={"micro": 2, "sync": False}),
    "everything reentrant": Case(moe, EVERYTHING | REENTRANT, ranks=4, optimiser={"fused": True}),
    "bf16": Case(partial(models.frozen, "side"), IGNORED | MIXED | RECOMPUTE, tolerance=0.02),
    "bf16 with fp32 outputs": Case(Toy, MIXED | ALIGN | {"output_dtype": "fp32"}, tolerance=0.02),
    "bf16 experts": Case(
        partial(Toy, models.Stacked, models.Fixed), experts(2) | IGNORED | MIXED, tolerance=0.02
    ),
    "bf16 beside a float32 module": Case(
        models.Precise,
        MIXED | {"ignored_modules": "side", "recompute_modules": "side"},
        tolerance=0.02,
    ),
    "llama": Case(models.llama, {"recompute_modules": "LlamaDecoderLayer"}),
    "mixtral": Case(models.mixtral, experts(4, path=HF_EXPERTS) | ALIGN, ranks=4),
    "mixtral eager reentrant": Case(
        partial(models.mixtral, experts_implementation="eager"),
        experts(2, path="MixtralExperts", recompute_modules="MixtralDecoderLayer", use_reentrant=1),
    ),
    "mixtral with no token": Case(models.starving_mixtral, experts(4, path=HF_EXPERTS), ranks=4),
    "qwen3_moe": Case(models.qwen3_moe, experts(2, False, HF_EXPERTS) | PREFETCH, ranks=4),
}


# Every case starts from a deferred model. These also start from one that has values.
EAGER = [
    "ep undivided",
    "not contiguous",
    "tied between units",
    "ep 2 of 2, reshard True",
    "one rank",
]
# Variants of cases that `make test` runs.
SWEPT = {
    *("replicated", "root only", "no reshard", "prefetch and align", "bf16 with fp32 outputs"),
    *("ignored frozen", "ignored and recomputed", "all ignored", "recompute behind frozen"),
    *("tied", "tied and aligned", "everything reentrant", "mixtral eager reentrant"),
    *("ep 1", "ep and reshard to 2", "ep undivided", "ep_forward group first"),
    *("ep 2 of 4, reshard False", "ep 4 of 4, reshard False"),
}
RUNS = [
    pytest.param(name, start, marks=[pytest.mark.sweep] if name in SWEPT else [])
    for start, names in [("deferred", CASES), ("eager", EAGER)]
    for name in names
]


def built(name, start, config=None):
    """The model with its values, sharded if there is a config."""
    torch.manual_seed(0)
    model = CASES[name].build() if start == "eager" else shardinit.defer(CASES[name].build)
    if config is not None:
        assert shardinit.shard(model, config) is model
    if start == "deferred":
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 99)
        shardinit.materialize(model, seed=0)
    return model


def _train(runs):
    results = {}
    for name, start in runs:
        case = CASES[name]
        model = built(name, start, case.config)
        initial = model_bytes(model)
        optimiser = optimiser_for(model, **case.optimiser)
        seen = train(model, optimiser, range(3), dist.get_rank(), case.ranks, **case.accumulation)
        calls = [module.calls for module in model.modules() if hasattr(module, "ep_forward")]
        sent = [count for module in model.modules() for count in getattr(module, "sent", ())]
        results[name, start] = seen | {"initial": initial, "calls": calls, "sent": sent}
    return results


@pytest.fixture(scope="module")
def trained(request):
    """Every selected run, by the number of ranks. They share processes, which saves warming up."""
    specs = (item.callspec for item in request.session.items if item.path == request.path)
    runs = defaultdict(list)
    for spec in specs:
        runs[CASES[spec.params["name"]].ranks].append((spec.params["name"], spec.params["start"]))
    return {ranks: run_ranks(ranks, _train, some, timeout=550) for ranks, some in runs.items()}


@pytest.mark.parametrize(("name", "start"), RUNS)
def test_ranks_start_and_train_as_one_process(trained, name, start):
    case, alone = CASES[name], built(name, start)
    by_rank = [results[name, start] for results in trained[case.ranks]]
    assert all(seen["initial"] == model_bytes(alone) for seen in by_rank)
    assert_same_training(by_rank, train_alone(alone), case.tolerance)
    assert by_rank[0]["calls"] == ([3, 3, 3] if name.startswith("ep_forward") else [])
    if name == "ep with no token to send":
        sent = [count for seen in by_rank for count in seen["sent"]]
        assert min(sent) == 0 < max(sent)
