"""Runs with adapters, fused experts and a stateful data loader."""

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit
from shardinit import CheckpointError, Checkpoints
from tests.support.bits import model_bytes
from tests.support.needs import needs
from tests.support.ranks import run_ranks
from tests.training.runs import Noisy, assert_resumes_exactly, batch, job, seed_all


def _mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "vocab_size": 11}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def _next_token(model):
    return model(tokens := batch()[None], labels=tokens).loss


def _with_experts(folder):
    config = {"expert_parallel_size": 2, "moe_modules": "{**}.experts"}
    options = {"build": _mixtral, "loss": _next_token}
    return assert_resumes_exactly(
        folder, 1, 2, lay_out=lambda model: shardinit.shard(model, config), **options
    )


@pytest.mark.integration
def test_parallel_experts_resume_in_one_process_and_open_in_from_pretrained(tmp_path):
    state, _ = run_ranks(2, _with_experts, tmp_path)
    assert job(tmp_path / "stopped", 2, build=_mixtral) == (2, state)
    opened = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "stopped/step-00000002")
    assert model_bytes(opened) == state["model"]


def _adapted():
    peft = needs("peft")
    model = Noisy()
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["body.0"]))


def _keys_in(step):
    files = [*step.glob("*.safetensors"), *step.glob("training/weights*.safetensors")]
    return {key.removeprefix("base_model.model.") for file in files for key in load_file(file)}


@pytest.mark.integration
def test_an_adapters_step_has_what_changed_and_checks_the_base(tmp_path):
    assert_resumes_exactly(tmp_path, build=_adapted)
    step = tmp_path / "stopped/step-00000004"
    assert {"body.0.lora_A.weight", "body.1.running_mean"} <= _keys_in(step)
    assert not {"embed.weight", "body.0.base_layer.weight"} & _keys_in(step)
    assert (step / "adapter_config.json").exists()
    other = _adapted()
    before = model_bytes(other)
    with pytest.raises(CheckpointError, match=r"another base.*embed\.weight"):
        Checkpoints(tmp_path / "stopped", other, {}).resume()
    assert model_bytes(other) == before


@pytest.mark.integration
def test_a_frozen_weight_that_changes_is_kept(tmp_path):
    def merge(model, optimizer, step):
        if step == 1:
            model.base_model.model.embed.weight.data.mul_(2)

    assert_resumes_exactly(tmp_path, build=_adapted, before=merge)
    assert "embed.weight" in _keys_in(tmp_path / "stopped/step-00000004")
    assert not (tmp_path / "stopped/step-00000004/adapter_config.json").exists()


def _with_a_loader(folder, stop):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    seed_all(dist.get_rank())
    data = torch.arange(24) % 11
    loader = StatefulDataLoader(data, 4, sampler=StatefulDistributedSampler(data))
    model = fully_shard(shardinit.defer(Noisy))
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpoints(folder, model, {"optimizer": optimizer, "data": loader}) as run:
        step = run.resume(seed=0)
        while step < stop:
            loader.sampler.set_epoch(step // len(loader))
            for tokens in loader:
                model(tokens).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.save(step := step + 1)
                if step == stop:
                    break
    return model_bytes(model)


def _stopped_at_each_step(root):
    expected = _with_a_loader(root / "unbroken", 5)
    return [_with_a_loader(root / "stopped", stop) == expected for stop in range(1, 6)]


@pytest.mark.integration
def test_dropout_and_a_data_loader_go_on_with_the_same_bits(tmp_path):
    needs("torchdata")
    assert run_ranks(2, _stopped_at_each_step, tmp_path) == [[False] * 4 + [True]] * 2


def _with_8_bit_moments(folder, stop, lay_out):
    from torchao.optim import AdamW8bit

    # Rank 0 gets 64 rows of the second weight, and quantises their moments. Rank 1 does not.
    model = lay_out(shardinit.defer(lambda: nn.Sequential(nn.Linear(128, 64), nn.Linear(64, 127))))
    optimizer = AdamW8bit(model.parameters())
    with Checkpoints(folder, model, {"optimizer": optimizer}) as run:
        for step in range(run.resume(seed=0), stop):
            model(torch.arange(128.0).add(step).sin()).square().sum().backward()
            with torch.compiler.set_stance("force_eager"):
                optimizer.step()
            optimizer.zero_grad()
            run.save(step + 1)
    return model_bytes(model)


def _8_bit_moments_on_ranks(root):
    for name, lay_out in {"sharded": fully_shard, "whole": lambda model: model}.items():
        _with_8_bit_moments(root / name, 1, lay_out)
        expected = _with_8_bit_moments(root / f"unbroken-{name}", 2, lay_out)
        assert _with_8_bit_moments(root / name, 2, lay_out) == expected
    with pytest.raises(CheckpointError, match=r"0\.weight is quantised"):
        _with_8_bit_moments(root / "whole", 2, fully_shard)
    with pytest.raises(CheckpointError, match="another layout"):
        _with_8_bit_moments(root / "sharded", 2, lambda model: model)
    torch.serialization.clear_safe_globals()
    with pytest.raises(CheckpointError, match="safe globals"):
        _with_8_bit_moments(root / "sharded", 2, fully_shard)


@pytest.mark.integration
def test_quantised_moments_resume_in_the_same_layout(tmp_path):
    needs("torchao")
    run_ranks(2, _8_bit_moments_on_ranks, tmp_path)


@pytest.mark.integration
def test_a_base_in_a_quantised_subclass_is_checked(tmp_path):
    peft, quantization = needs("peft"), needs("torchao.quantization")

    def resume(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
        nn.init.eye_(model[1].weight)
        quantization.quantize_(model[0], quantization.Int8WeightOnlyConfig())
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["1"]))
        with Checkpoints(tmp_path, model, {}) as run:
            start = run.resume()
            run.save(start + 1)
        return start

    assert [resume(0), resume(0)] == [0, 1]
    with pytest.raises(CheckpointError, match=r"another base.*0\.weight"):
        resume(1)
