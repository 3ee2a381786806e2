"""What people do with a sharded model beside the plain loop gives the results of one process."""

import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)

import shardinit
from shardinit.model.paths import canonical
from tests.parallel import models
from tests.parallel.training import batch
from tests.support.bits import whole
from tests.support.ranks import run_ranks

TOY = {"moe_modules": "Stacked", "expert_parallel_size": 2, "ignored_modules": "side"}
MIXTRAL = {"moe_modules": "MixtralExperts", "expert_parallel_size": 2}
MIXED = {"param_dtype": "bf16", "reduce_dtype": "fp32"}
FAMILIES = {
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8},
    "granitemoe": {"num_local_experts": 4},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 8,
        "shared_expert_intermediate_size": 8,
    },
    "deepseek_v3": {
        "n_routed_experts": 4,
        **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
        **dict.fromkeys(["moe_intermediate_size", "q_lora_rank", "kv_lora_rank", "v_head_dim"], 8),
        **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim"], 4),
    },
}
moe = partial(models.Toy, models.Stacked, depth=2)


def pair(build, config, part=""):
    """The model sharded, and the same model whole."""
    sharded, alone = shardinit.defer(build), shardinit.defer(build)
    shardinit.shard(sharded.get_submodule(part), config)
    for model in (sharded, alone):
        shardinit.materialize(model, seed=0)
    return sharded, alone


def assert_same_gradients(sharded, alone, loss=lambda model, tokens: model(tokens), atol=2e-5):
    gradients = []
    for model, tokens in [(sharded, batch(0, dist.get_rank(), 2)), (alone, batch(0))]:
        loss(model, tokens).backward()
        gradients.append({canonical(name): whole(p.grad) for name, p in model.named_parameters()})
    torch.testing.assert_close(*gradients, atol=atol, rtol=10 * atol)


def generating():
    config = MIXTRAL | {"ignored_modules": "model.norm", "recompute_modules": "model.layers.{*}"}
    sharded, alone = pair(models.mixtral, config, "lm")
    tokens = batch(0, dist.get_rank(), 2)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "attention_mask": torch.ones_like(tokens)}
    assert torch.equal(*(model.lm.eval().generate(tokens, **options) for model in (sharded, alone)))
    assert_same_gradients(sharded.train(), alone.train())


def evaluating_between_steps():
    sharded, alone = pair(moe, TOY)
    assert_same_gradients(sharded, alone)
    with torch.inference_mode():
        torch.testing.assert_close(sharded(batch(1)), alone(batch(1)))
    assert_same_gradients(sharded, alone)


def two_forwards_for_one_backward():
    assert_same_gradients(*pair(moe, TOY), lambda model, x: model(x) + model(x.flip(1)))


def unfreezing_an_ignored_module():
    sharded, alone = pair(partial(models.frozen, "side"), {"ignored_modules": "side"})
    assert_same_gradients(sharded.requires_grad_(), alone.requires_grad_())


def the_checkpointing_of_transformers():
    for use_reentrant in (False, True):
        sharded, alone = pair(models.mixtral, MIXTRAL | {"ignored_modules": "MixtralRMSNorm"})
        sharded.lm.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        assert_same_gradients(sharded, alone)


def full_state_dicts():
    sharded, alone = pair(models.mixtral, MIXTRAL | {"ignored_modules": "lm.lm_head"})
    options = StateDictOptions(full_state_dict=True)
    torch.testing.assert_close(get_model_state_dict(sharded, options=options), alone.state_dict())
    for tensor in alone.state_dict().values():
        tensor.mul_(0.5)
    set_model_state_dict(sharded, dict(alone.state_dict()), options=options)
    assert_same_gradients(sharded, alone)


def compiling_the_blocks():
    config = MIXED | {"ignored_modules": ["side", "layers.1.norm"], "recompute_modules": "Block"}
    sharded, alone = pair(models.Toy, config)
    for layer in sharded.layers:
        layer.compile(backend="aot_eager")
    assert_same_gradients(sharded, alone, atol=0.02)


def compiling_the_model():
    sharded, alone = pair(moe, TOY)
    assert_same_gradients(torch.compile(sharded, backend="eager"), alone)
    sharded, alone = pair(models.Precise, MIXED | {"ignored_modules": ["side", "embed"]})
    assert_same_gradients(torch.compile(sharded, backend="aot_eager"), alone, atol=0.02)


def another_family(model_type):
    build = partial(models.Causal, model_type, num_experts_per_tok=2, **FAMILIES[model_type])
    paths = [name for name, _ in build().named_modules() if name.endswith(".experts")]
    config = {"moe_modules": paths, "expert_parallel_size": 2, "align_fsdp_param_groups": True}
    assert_same_gradients(*pair(build, config))


QUICK = [
    generating,
    evaluating_between_steps,
    two_forwards_for_one_backward,
    unfreezing_an_ignored_module,
    the_checkpointing_of_transformers,
    full_state_dicts,
]


def _failures(uses):
    failures = {}
    for use in uses:
        try:
            use()
            failures[use] = ""
        except AssertionError:
            failures[use] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(2, _failures, QUICK)


@pytest.mark.parametrize("use", QUICK)
def test_use(by_rank, use):
    assert [failures[use] for failures in by_rank] == ["", ""]


@pytest.mark.sweep
@pytest.mark.parametrize("use", [compiling_the_blocks, compiling_the_model])
def test_torch_compile(use):
    run_ranks(2, use)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_dispatcher_serves_other_families(model_type):
    run_ranks(2, another_family, model_type)
