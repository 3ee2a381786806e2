"""What one layout of a Megatron GPT saves, another loads."""

import functools

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import shardinit
from tests.integrations.megatron.models import (
    DENSE,
    MOE,
    assembled,
    assert_same,
    built,
    enter_layout,
    fingerprint,
    gpt,
)


def on_disk(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def _loads_in_other_layouts(folder, options, first, others):
    model = built(gpt(enter_layout(**first), **options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(3).add_(1)
    want = assembled(model)
    shardinit.save(model, folder)
    saved = on_disk(folder)
    assert sum(map(torch.numel, saved.values())) == sum(map(torch.numel, want.values()))
    qkv = "self_attention.linear_qkv.weight"
    assert torch.equal(saved[f"decoder.layers.3.{qkv}"], want[f"decoder.layers.{qkv}"][3])
    for layout in others:
        build = gpt(enter_layout(**layout), **options)
        assert_same(assembled(built(build, seed=None, checkpoint=folder)), want)
    live = shardinit.load(built(build, seed=1), folder, process_group=dist.group.WORLD)
    assert_same(assembled(live), want)
    assert_same(assembled(built(lambda: shardinit.load(build(), folder), seed=None)), want)


@pytest.mark.parametrize(
    ("options", "first", "others"),
    [
        (DENSE, {"tp": 2, "pp": 2}, [{}, {"pp": 4}, {"tp": 4}]),
        pytest.param(DENSE, {}, [{"tp": 2, "pp": 2}], marks=pytest.mark.sweep),
        (MOE, {"tp": 2, "ep": 2}, [{"pp": 2, "ep": 2}]),
    ],
    ids=["dense", "dense_from_replicas", "moe"],
)
def test_saved_in_one_layout_it_loads_in_others(on_ranks, tmp_path, options, first, others):
    on_ranks(_loads_in_other_layouts, tmp_path, options, first, others)


def _saves_other_forms(folder):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer.module import Float16Module

    shardinit.save(built(gpt(enter_layout(), **DENSE)), folder / "whole")
    want = on_disk(folder / "whole")

    layout = enter_layout(tp=2, pp=2, vp=2)
    stages = [shardinit.defer(gpt(layout, vp_stage=stage, **DENSE)) for stage in range(2)]
    shardinit.save(stages, folder / "deferred", seed=0)
    assert_same(on_disk(folder / "deferred"), want)
    for stage in stages:
        shardinit.materialize(stage, checkpoint=folder / "whole")
    shardinit.save(stages, folder / "stages")
    assert_same(on_disk(folder / "stages"), want)

    build = gpt(enter_layout(tp=2, pp=2), bf16=True, **DENSE)
    for name, options in {
        "drawn": {},
        "loaded": {"seed": 1, "checkpoint": folder / "whole"},
    }.items():
        half = built(lambda: Float16Module(build.args[0], build()), **options)
        shardinit.save(half, folder / name)
        assert_same(on_disk(folder / name), {key: t.bfloat16() for key, t in want.items()})
    wrapped = DistributedDataParallel(half.config, DistributedDataParallelConfig(), half)
    assert fingerprint(wrapped) == fingerprint(half.module)


@pytest.mark.sweep
def test_deferred_virtual_and_wrapped_models(on_ranks, tmp_path):
    on_ranks(_saves_other_forms, tmp_path)


def _saves_megatrons_own_values(folder):
    torch.manual_seed(0)
    model = gpt(enter_layout(tp=4), use_cpu_initialization=True, **DENSE)()
    want = assembled(model)
    shardinit.save(model, folder)
    build = gpt(enter_layout(tp=2, pp=2), perform_initialization=False, **DENSE)
    assert_same(assembled(built(build, checkpoint=folder)), want)


def test_a_model_that_was_never_deferred(on_ranks, tmp_path):
    on_ranks(_saves_megatrons_own_values, tmp_path)


def _moves_between_layouts():
    source = built(gpt(enter_layout(tp=2, ep=2), **MOE, num_layers=2))
    want = assembled(source)
    target = built(gpt(enter_layout(pp=2, ep=2), **MOE, num_layers=2), seed=1)
    shardinit.load(target, source, process_group=dist.group.WORLD)
    assert_same(assembled(target), want)


def test_a_live_model_loads_into_another_layout(on_ranks):
    on_ranks(_moves_between_layouts)


class Numbered(torch.nn.Module):
    """Its extra state is no tensor, as that of Transformer Engine's layers may be."""

    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def _keeps_extra_state(folder):
    def build(is_numbered, layout):
        model = gpt(layout, **DENSE)()
        for layer in model.decoder.layers:
            layer.extra = Numbered({"number": layer.layer_number * is_numbered})
        return model

    shardinit.save(built(functools.partial(build, True, enter_layout(pp=4))), folder)
    model = shardinit.defer(build, False, enter_layout(tp=2, pp=2))
    shardinit.materialize(shardinit.defer(shardinit.load, model, folder))
    assert all(each.extra.state == {"number": each.layer_number} for each in model.decoder.layers)
    assert fingerprint(model) == fingerprint(built(gpt(enter_layout(), **DENSE)))


def test_an_edit_loads_each_layers_own_extra_state(on_ranks, tmp_path):
    on_ranks(_keeps_extra_state, tmp_path)


def _resumes(folder):
    def run(steps, name, **layout):
        model = shardinit.defer(gpt(enter_layout(**layout), **MOE, num_layers=2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
        with shardinit.Checkpoints(folder / name, model, {"optimizer": optimizer}) as saved:
            first = saved.resume(seed=0)
            for _ in range(first, steps):
                for parameter in model.parameters():
                    parameter.grad = parameter.detach() * 2 + 0.5
                optimizer.step()
            saved.save(steps)
        return first, assembled(model)

    _, want = run(2, "straight")
    run(1, "moved", tp=2, ep=2)
    first, got = run(2, "moved", pp=2, ep=2)
    assert first == 1
    torch.testing.assert_close(got, want, rtol=0, atol=1e-7)


@pytest.mark.sweep
def test_checkpoints_resume_an_optimiser_in_another_layout(on_ranks, tmp_path):
    on_ranks(_resumes, tmp_path)
