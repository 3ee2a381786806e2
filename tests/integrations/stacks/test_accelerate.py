"""`prepare` gives a deferred model the sharding and the losses that an ordinary one gets."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

import shardinit
from tests.integrations.stacks import machine
from tests.integrations.stacks.jobs import (
    pretrained,
    tiny_llama,
    train_steps,
    whole_state,
    with_values,
)
from tests.support.memory import MiB, peak_growth
from tests.support.needs import needs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.integration
accelerate = needs("accelerate")

FSDP2 = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"}
FSDP1 = FSDP2 | {"fsdp_version": 1, "use_orig_params": True}
PLUGINS = {
    "ddp": None,
    "fsdp2": FSDP2,
    "ram_efficient": FSDP2 | {"cpu_ram_efficient_loading": True},
    "ignored_module": FSDP2 | {"ignored_modules": r"model\.layers\.0\.mlp"},
    "fsdp1": FSDP1,
}


def make_accelerator(settings):
    machine.forget_accelerators()
    plugin = settings and accelerate.FullyShardedDataParallelPlugin(**settings)
    return accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)


def prepare(*arguments, **options):
    return shardinit.integrations.accelerate.prepare(*arguments, **options)


def run_job(settings, build, **options):
    accelerator = make_accelerator(settings)
    model = build()
    objects = model, torch.optim.AdamW(model.parameters(), lr=1e-2)
    is_ours = shardinit.is_deferred(model)
    prepared = (
        prepare(accelerator, *objects, **options) if is_ours else accelerator.prepare(*objects)
    )
    if settings and settings.get("cpu_ram_efficient_loading"):
        assert accelerator.state.fsdp_plugin.cpu_ram_efficient_loading
    kinds = [type(module).__name__ for module in prepared[0].modules()]
    return kinds, train_steps(*prepared, accelerator.backward)


def check_memory(settings):
    def build():
        return nn.Sequential(*(nn.Linear(2048, 1024) for _ in range(16)))  # 128 MiB

    wrap = {"auto_wrap_policy": "size_based_wrap", "min_num_params": 1000}
    accelerator, model = make_accelerator(settings | wrap), shardinit.defer(build)
    machine.with_prompt_frees()
    with peak_growth() as growth:
        prepare(accelerator, model, seed=0)
    assert growth.bytes < 110 * MiB, growth
    assert not shardinit.is_deferred(model)


def check_models_that_have_values(base):
    expected = whole_state(pretrained(base, False))
    for settings in (None, FSDP2):
        for model in (tiny_llama(), shardinit.defer(tiny_llama)):
            model.model.layers[0] = tiny_llama().model.layers[0]
            prepare(make_accelerator(settings), model, checkpoint=base)
            torch.testing.assert_close(whole_state(model), expected, rtol=0, atol=0)
    student, teacher = shardinit.defer(tiny_llama), tiny_llama()
    before = whole_state(teacher)
    with pytest.raises(ValueError, match=r"not clear which models.*shardinit\.load"):
        prepare(make_accelerator(None), student, teacher, checkpoint=base)
    prepare(make_accelerator(None), shardinit.load(student, base), teacher)
    torch.testing.assert_close(whole_state(teacher), before, rtol=0, atol=0)
    critic, other = nn.Linear(2, 2), shardinit.defer(tiny_llama)
    prepare(make_accelerator(None), other, critic, checkpoint=base)
    for model in (student, other):
        torch.testing.assert_close(whole_state(model), expected, rtol=0, atol=0)
    path = "/nowhere" if torch.distributed.get_rank() else base
    with pytest.raises(shardinit.CheckpointError, match="nowhere"):  # and no rank waits
        prepare(make_accelerator(FSDP1), shardinit.defer(tiny_llama), checkpoint=path)


def check_refusals():
    accelerator, model = make_accelerator(FSDP1), shardinit.defer(tiny_llama)
    with pytest.raises(ValueError, match=r"cannot take rules=.*defer\(function, model\)"):
        prepare(accelerator, model, seed=0, rules={"model.norm": "nn.init.zeros_"})
    with pytest.raises(ValueError, match="seed is required"):
        prepare(accelerator, model)
    with pytest.raises(TypeError, match="'sead'"):
        prepare(accelerator, model, sead=0)
    with pytest.raises(TypeError, match="must be an Accelerator"):
        prepare(model, seed=0)
    assert all(parameter.is_meta for parameter in model.parameters())
    shardinit.defer(lambda m: nn.init.zeros_(m.model.norm.weight), model)
    with FullyShardedDataParallel.summon_full_params(prepare(accelerator, model, seed=0)):
        assert not model.model.norm.weight.any()

    accelerator = make_accelerator(None)
    with pytest.raises(shardinit.RecordingError, match="seed"):
        prepare(accelerator, shardinit.defer(tiny_llama), seed=accelerator.process_index)
    with pytest.raises(ValueError, match="already sharded"):
        prepare(accelerator, shardinit.shard(shardinit.defer(tiny_llama)), seed=0)

    accelerator = make_accelerator(FSDP2 | {"activation_checkpointing": True})
    with pytest.warns(UserWarning, match="do not apply: activation_checkpointing"):
        model = prepare(accelerator, shardinit.shard(shardinit.defer(tiny_llama)), seed=0)
    assert isinstance(model.lm_head.weight, DTensor)
    assert not shardinit.is_deferred(model)


def work(base):
    machine.as_under_torchrun()
    machine.with_fsdp_on_the_cpu()
    results = {
        name: [
            run_job(settings, lambda: shardinit.defer(tiny_llama), seed=5),
            run_job(settings, lambda: with_values(tiny_llama, 5)),
        ]
        for name, settings in PLUGINS.items()
    }
    results["fsdp1_checkpoint"] = [
        run_job(FSDP1, lambda: shardinit.defer(tiny_llama), checkpoint=base),
        run_job(FSDP1, lambda: pretrained(base, False)),
    ]
    check_models_that_have_values(base)
    check_refusals()
    for name in ("ram_efficient", "fsdp1"):
        check_memory(PLUGINS[name])
    return results


@pytest.fixture(scope="module")
def results(base):
    return run_ranks(2, work, base, timeout=500)[1]


@pytest.mark.parametrize("name", [*PLUGINS, "fsdp1_checkpoint"])
def test_the_wrappers_and_losses_are_an_ordinary_models(results, name):
    ours, ordinary = results[name]
    assert ours == ordinary
