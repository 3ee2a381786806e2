"""Quantised bases through the Trainer and `Checkpoints`, against an eager model in one process."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import shardinit
from tests.integrations.qlora_jobs import adamw, adapted, four_bits, losses, opened, publish, ready
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import fsdp, logged_losses, make_trainer, training_arguments
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.integration, pytest.mark.sweep]
needs("accelerate"), needs("bitsandbytes"), needs("peft"), needs("torchao")


def torchao(name):
    from torchao.prototype import quantized_training as training
    from torchao.prototype._nf4tensor_api import NF4WeightOnlyConfig
    from torchao.quantization import Int8WeightOnlyConfig
    from transformers import TorchAoConfig

    configs = {
        "nf4": NF4WeightOnlyConfig,
        "int8": training.int8_weight_only_quantized_training,
        "mixed": training.Int8MixedPrecisionTrainingConfig,
        "bitnet": training.bitnet_training,
        "inference": Int8WeightOnlyConfig,
    }
    return TorchAoConfig(configs[name]())


def qlora(base, name):
    return adapted(opened(base, four_bits() if name == "bitsandbytes" else torchao(name)))


TRAINER_JOBS = {
    "bitsandbytes": ("bitsandbytes", fsdp()),
    "sharded": ("bitsandbytes", fsdp(state_dict_type="SHARDED_STATE_DICT")),
    "recomputed": ("bitsandbytes", fsdp(activation_checkpointing=True)),
    "ddp": ("bitsandbytes", {}),
    "nf4": ("nf4", fsdp(state_dict_type="SHARDED_STATE_DICT")),
    "int8": ("int8", fsdp()),
}
LOOP_JOBS = ["nf4", "int8", "mixed", "bitnet"]
# These round activations too, so the order of a sum can change a loss visibly.
ROUNDING = ["mixed", "bitnet"]


def through_the_trainer(base, folder, name, options):
    found = []
    for resume in (None, str(folder / "checkpoint-2")):
        arguments = training_arguments(folder, save_strategy="steps", save_steps=2, **options)
        trainer = make_trainer(shardinit.defer(qlora, base, name), arguments)
        trainer.train(resume_from_checkpoint=resume)
        found.append(logged_losses(trainer))
        dist.barrier()
    trainer.save_model(str(folder / "adapter"))
    return found


def through_checkpoints(base, folder, name):
    found = []
    for _ in range(2):
        model = shardinit.shard(shardinit.defer(qlora, base, name))
        optimizer = adamw(model)
        with shardinit.Checkpoints(folder, model, {"optimizer": optimizer}) as run:
            step = run.resume(seed=0)
            found.append(losses(model, optimizer, 2))
            run.save(step + 2)
    return torch.cat(found)


def through_plain_fsdp(base, name):
    model = qlora(base, name)
    for unit in (*model.get_base_model().model.layers, model):
        fully_shard(unit)
    return losses(model, adamw(model), 4)


def work(base, folder):
    machine.as_under_torchrun()
    machine.with_fsdp_on_the_cpu()
    found = {name: through_checkpoints(base, folder / "loop" / name, name) for name in LOOP_JOBS}
    found |= {("plain", name): through_plain_fsdp(base, name) for name in ROUNDING}
    model = shardinit.defer(qlora, base, "inference")
    with pytest.raises(shardinit.ConfigError, match=r"cannot shard a Int8Tensor.*ignored_modules"):
        shardinit.shard(model)
    kept_whole = ready(lambda: qlora(base, "inference"), {"ignored_modules": "{**}.base_layer"})
    found["inference"] = losses(kept_whole, adamw(kept_whole), 4)
    fsdp1 = fsdp(version=1, sync_module_states=False, cpu_ram_efficient_loading=False)
    for name, options, says in (
        ("inference", fsdp(), "cannot shard a Int8Tensor"),
        ("bitsandbytes", fsdp1, r"4-bit codes in .*q_proj.*Use FSDP2"),
    ):
        with pytest.raises(shardinit.ConfigError, match=says):
            through_the_trainer(base, folder / "refused", name, options)
    for job, (name, options) in TRAINER_JOBS.items():
        found["trainer", job] = through_the_trainer(base, folder / job, name, options)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    publish(folder / "base", hidden_size=256, intermediate_size=128)  # whole blocks of NF4
    return folder


@pytest.fixture(scope="module")
def on_ranks(folder):
    return run_ranks(2, work, folder / "base", folder, timeout=900)[0]


@pytest.mark.parametrize("name", [*LOOP_JOBS, "inference"])
def test_torchaos_configs_train_and_resume_as_one_process(name, folder, on_ranks):
    eager = qlora(folder / "base", name)
    tolerance = 2e-2 if name in ROUNDING else 1e-5
    assert_close(on_ranks[name], losses(eager, adamw(eager), 4), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ROUNDING)
def test_those_that_round_activations_equal_torchao_on_the_same_ranks(name, on_ranks):
    assert torch.equal(on_ranks[name], on_ranks["plain", name])


@pytest.mark.parametrize("job", TRAINER_JOBS)
def test_the_trainer_trains_resumes_and_saves_the_adapter(job, folder, on_ranks):
    eager = qlora(folder / "base", TRAINER_JOBS[job][0])
    eager.get_base_model().is_quantized = False  # or the Trainer would refuse torchao's NF4
    trainer = make_trainer(eager, training_arguments(folder / "eager"), is_ours=False)
    trainer.train()
    whole_run, resumed = on_ranks["trainer", job]
    assert whole_run == pytest.approx(logged_losses(trainer), abs=2e-4)
    assert resumed == whole_run
    saved = load_file(folder / job / "adapter/adapter_model.safetensors")
    wanted = {n.replace(".default", ""): p for n, p in eager.named_parameters() if p.requires_grad}
    assert_close(saved, wanted, atol=1e-3, rtol=0)
