"""`shard` applies transformers' own plans to a deferred model."""

import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

import shardinit
from shardinit._torch.groups import timeout_of
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import BATCH, TOKENS, pretrained, whole_state, with_values
from tests.support.models import Net, llama
from tests.support.ranks import fake_rank, run_ranks

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 102,
    "tie_word_embeddings": True,
}
even_llama = functools.partial(llama, **SIZES)


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=4, **SIZES))


def losses(model):
    """Every rank takes the same batch, so one process is the reference for any plan."""
    result = []
    for tokens in TOKENS[:BATCH].expand(3, -1, -1):
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.5, foreach=False).step()
        model.zero_grad()
        result.append(loss.item())
    return result


def check_plan(build, config):
    model, ordinary = shardinit.shard(shardinit.defer(build), config), with_values(build, 3)
    shardinit.materialize(model, seed=3)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert isinstance(model.lm_head.weight, DTensor)
    torch.testing.assert_close(whole_state(model), ordinary.state_dict(), rtol=0, atol=0)
    assert losses(model) == pytest.approx(losses(ordinary), abs=1e-4)
    torch.testing.assert_close(whole_state(model), ordinary.state_dict(), rtol=1e-3, atol=1e-5)
    return model


def two_ranks_work(folder):
    machine.as_under_torchrun()
    check_plan(llama, DistributedConfig(fsdp_size=2))  # two FSDP groups share an uneven shard
    model = check_plan(mixtral, DistributedConfig(fsdp_size=2, ep_size=2))
    assert model.model.layers[0].mlp.experts.num_experts == 2

    model = check_plan(even_llama, DistributedConfig(tp_size=2))
    assert model.model.layers[0].mlp.down_proj.weight.to_local().shape == (32, 24)
    model.save_pretrained(folder)
    trained = whole_state(model)
    dist.barrier()
    loaded = shardinit.shard(pretrained(folder, True), DistributedConfig(tp_size=2))
    shardinit.materialize(loaded)
    torch.testing.assert_close(whole_state(loaded), trained, rtol=0, atol=0)

    stage = shardinit.shard(shardinit.defer(even_llama), DistributedConfig(pp_size=2))
    shardinit.materialize(stage, seed=3)
    expected = with_values(even_llama, 3).state_dict()
    assert all(torch.equal(value, expected[name]) for name, value in stage.state_dict().items())
    assert len(stage.state_dict()) < len(expected)


def test_each_plan_trains_as_one_process_does(tmp_path):
    run_ranks(2, two_ranks_work, tmp_path)


def four_ranks_work():
    machine.as_under_torchrun()
    model = check_plan(even_llama, DistributedConfig(tp_size=2, fsdp_size=2))
    assert model.lm_head.weight.device_mesh.shape == (2, 2)


@pytest.mark.integration
def test_tensor_parallelism_goes_with_fsdp():
    run_ranks(4, four_ranks_work)


def test_a_config_that_does_not_fit_is_refused_and_changes_nothing():
    with fake_rank(0, 2):
        model = shardinit.defer(even_llama)
        with pytest.raises(shardinit.ConfigError, match=r"4 ranks \(fsdp_size=2 \* tp_size=2\)"):
            shardinit.shard(model, DistributedConfig(tp_size=2, fsdp_size=2))
        with pytest.raises(shardinit.ConfigError, match="has no `ep_plan`"):
            shardinit.shard(model, DistributedConfig(fsdp_size=2, ep_size=2))
        assert not model.is_distributed_loading_by_transformers
        assert model.lm_head.weight is model.model.embed_tokens.weight
        shardinit.materialize(model, seed=3)
    assert shardinit.fingerprint(model) == shardinit.fingerprint(with_values(even_llama, 3))


def test_a_plan_that_splits_a_tie_in_two_ways_is_refused():
    config = DistributedConfig(tp_size=2, tp_plan={"lm_head": "rowwise_split_input"})
    with fake_rank(0, 2), pytest.raises(shardinit.ConfigError, match="weight and lm_head"):
        shardinit.shard(shardinit.defer(even_llama), config)


def test_only_a_deferred_model_of_transformers_is_taken():
    config = DistributedConfig(fsdp_size=2)
    with fake_rank(0, 2):
        with pytest.raises(shardinit.ConfigError, match="do not fit this Net"):
            shardinit.shard(shardinit.defer(Net), config)
        with pytest.raises(ValueError, match="needs a deferred model"):
            shardinit.shard(even_llama(), config)


def _timeouts():
    model = shardinit.shard(shardinit.defer(even_llama), DistributedConfig(tp_size=2, fsdp_size=2))
    mesh = model.model.layers[0].mlp.up_proj.weight.device_mesh
    return [
        round(timeout_of(g).total_seconds()) for g in (dist.group.WORLD, *mesh.get_all_groups())
    ]


def test_the_librarys_groups_inherit_the_timeout():
    for ours, *theirs in run_ranks(4, _timeouts):
        assert theirs == [ours, ours]
        assert ours != dist.default_pg_timeout.total_seconds()
