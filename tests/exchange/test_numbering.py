"""Stages that number their layers from 0 are refused, and other shared names are not."""

import functools

import pytest
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import shardinit
from shardinit import CheckpointError, RecordingError
from tests.support.bits import same_bits
from tests.support.ranks import run_ranks

REFUSAL = "number their layers from 0"


def stage(*names):
    """A module with a layer under each dotted name."""
    root = nn.Module()
    for name in names:
        *parents, last = name.split(".")
        module = root
        for part in parents:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.add_module(last, nn.Linear(2, 2))
    return root


def built(names, **options):
    model = shardinit.defer(stage, *names.split())
    shardinit.materialize(model, seed=0, **options)
    return model


@pytest.mark.parametrize(
    "stages",
    [
        ("embed layers.0", "layers.0 head"),
        ("layers.0 layers.1", "layers.0"),
        ("0.embed 1.block", "0.block 1.block"),
        ("embed layer_0", "layer_0 head"),
        ("fc1 layers.0", "layers.0 fc2"),
        ("embed ln_1 layers.0", "layers.0 ln_2 head"),
        ("embed", "layers.0", "layers.0", "head"),
        ("embed layers.0.attn layers.0.experts.0", "head layers.0.attn layers.0.experts.1"),
    ],
)
def test_save_refuses_layers_that_are_numbered_alike(stages, tmp_path):
    with pytest.raises(CheckpointError, match=REFUSAL):
        shardinit.save(list(map(built, stages)), tmp_path)


@pytest.mark.parametrize(
    "stages",
    [
        ("embed layers.0", "embed layers.1 head"),
        ("fc1 embed", "fc1 head"),
        ("embed", "layers.0", "embed", "layers.0"),
        ("tower.0 layer_0", "tower.0 layer_1"),
        ("tower.0 embed layers.0", "tower.0 layers.1 head"),
        ("layers.0.attn layers.0.experts.0", "layers.0.attn layers.0.experts.1"),
    ],
)
def test_stages_may_share_what_is_named_from_the_whole_model(stages, tmp_path):
    shardinit.save(list(map(built, stages)), tmp_path)
    whole = built(" ".join(stages)).state_dict()
    saved = load_file(tmp_path / "model.safetensors")
    assert saved.keys() == whole.keys()
    assert all(same_bits(saved[name], whole[name]) for name in whole)


def _check_every_job(folder):
    rank, world = dist.get_rank(), {"process_group": dist.group.WORLD}
    names = ["embed layers.0", "layers.0 head"][rank]
    deferred, live = shardinit.defer(stage, *names.split()), built(names)
    right = built(["embed layers.0", "layers.1 head"][rank], **world)
    whole = built("embed layers.0 layers.1 head")
    assert shardinit.fingerprint(right, **world) == shardinit.fingerprint(whole)
    shardinit.save(right, folder / "right")
    jobs = [
        (RecordingError, functools.partial(shardinit.materialize, deferred, seed=0)),
        (RecordingError, lambda **more: shardinit.load(live, folder / "all", **more)),
        (CheckpointError, functools.partial(shardinit.save, deferred, folder / "a", seed=0)),
        (CheckpointError, functools.partial(shardinit.save, live, folder / "b")),
        (ValueError, functools.partial(shardinit.fingerprint, live)),
        (ValueError, functools.partial(shardinit.audit, live)),
    ]
    shardinit.save(built("embed layers.0 head"), folder / "all")
    for error, job in jobs:
        with pytest.raises(error, match=f"(?s)Ranks 0 and 1 .*layers.0.weight.*{REFUSAL}"):
            job(**world)
    assert shardinit.is_deferred(deferred)
    with pytest.raises(CheckpointError, match=REFUSAL):  # noqa: SIM117
        with shardinit.Checkpoints(folder / "run", live, {}) as run:
            run.save(1)


def test_every_job_refuses_them_on_every_rank(tmp_path):
    run_ranks(2, _check_every_job, tmp_path)


def _check_a_repeated_middle():
    rank, world = dist.get_rank(), {"process_group": dist.group.WORLD}
    with pytest.raises(RecordingError, match=f"(?s)Ranks 1 and 2 .*layers.0.weight.*{REFUSAL}"):
        built(["embed", "layers.0", "layers.0"][rank], **world)
    whole = shardinit.fingerprint(built("embed layers.0"))
    group = dist.new_group([1, 2])
    model = built(["embed", "layers.0", "layers.0"][rank])
    model = nn.parallel.DistributedDataParallel(model, process_group=group) if rank else model
    assert shardinit.fingerprint(model, **world) == whole


def test_ranks_with_the_same_layers_are_no_replicas_if_the_rest_has_none():
    run_ranks(3, _check_a_repeated_middle)
