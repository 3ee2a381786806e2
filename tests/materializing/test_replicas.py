"""Replicas read a checkpoint once between them, and get the bits of reading alone."""

import functools
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardinit
from shardinit.exchange import broadcasts
from tests.parallel.models import Stacked, Toy
from tests.support.bits import model_bytes
from tests.support.gpus import run_gpu_ranks
from tests.support.ranks import fake_rank, run_ranks


def net(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(301, 64), nn.Linear(64, 33), nn.BatchNorm1d(33))
    model[1].register_buffer("flags", torch.rand(5) > 0.5)
    return model


def edited(path):
    model = shardinit.load(net(), path)
    model[1].weight.data.mul_(3)
    return model.bfloat16()


def tuned(rank=0):
    """Differ from other ranks only far from both ends of the file."""
    model = net()
    model[0].weight.data[150] = rank
    return model


def flat(model):
    """Put two parameters side by side in one storage."""
    weights = [model[0].weight, model[1].weight]
    parts = torch.empty(sum(w.numel() for w in weights)).split([w.numel() for w in weights])
    for weight, part in zip(weights, parts, strict=True):
        weight.data = part.view_as(weight)
    return model


def with_experts():
    torch.manual_seed(0)
    return Toy(functools.partial(Stacked, inner=500), depth=1)


def loaded(model, **options):
    """Return the model's bytes, and how many this rank has read."""
    with mock.patch("os.preadv", wraps=os.preadv) as reading:
        shardinit.materialize(model, **options)
    read = sum(len(part) for call in reading.call_args_list for part in call.args[1])
    return model_bytes(model), read


def failure(model, **options):
    try:
        shardinit.materialize(model, **options)
    except (Exception, KeyboardInterrupt) as error:
        return type(error), str(error), all(p.is_meta for p in model.parameters())
    return None


def layouts(root):
    rank, world, path = dist.get_rank(), dist.group.WORLD, root / "ours"
    broadcasts.BUCKET_BYTES = 2**13
    mesh = init_device_mesh("cpu", (2, 2))

    def hsdp(build=net, *arguments):
        return shardinit.shard(shardinit.defer(build, *arguments), {"sharding_size": 2})

    def on_mesh():
        model = net(1)
        for module, placements in {0: [Replicate()] * 2, 1: [Shard(1), Replicate()]}.items():
            model[module].weight = nn.Parameter(
                distribute_tensor(model[module].weight, mesh, placements)
            )
        return model

    def stage():
        return nn.ModuleDict({str(rank % 2): net()[rank % 2]})

    config = {"moe_modules": "layers.{*}.experts", "expert_parallel_size": 2}
    config["reshard_local_experts"] = False
    replicated_experts = shardinit.shard(shardinit.defer(with_experts), config)
    own, together = root / f"own{rank}.safetensors", {"process_group": world}
    alike = root / f"tuned{rank}.safetensors"
    found = {
        "hsdp": loaded(hsdp(), checkpoint=path),
        "ddp": loaded(shardinit.defer(net), checkpoint=path, **together),
        "live": loaded(flat(net(1)), checkpoint=path, **together),
        "two axes": loaded(on_mesh(), checkpoint=path),
        "copies": loaded(hsdp(), checkpoint=root / ("ours", "copy")[rank // 2]),
        "edited": loaded(hsdp(edited, path)),
        "experts": loaded(replicated_experts, checkpoint=root / "experts"),
        "stages": loaded(shardinit.defer(stage), checkpoint=path, **together),
        "own files": loaded(shardinit.defer(net), checkpoint=own, verify=False, **together),
        "alike files": loaded(shardinit.defer(tuned), checkpoint=alike, verify=False, **together),
        "other save": failure(hsdp(), checkpoint=root / ("ours", "other")[rank // 2]),
        "damaged": failure(hsdp(), checkpoint=root / "damaged"),
    }
    faults = {
        "read": ("shardinit.materializing.filling.replay_many_", OSError("gone")),
        "copy": ("shardinit.exchange.broadcasts.as_bits", OSError("gone")),
        "Ctrl-C": ("shardinit.exchange.broadcasts._copy_", lambda *_, **__: interrupt()),
    }
    for name, (target, effect) in faults.items():
        model = hsdp()
        if rank == 3:
            with mock.patch(target, side_effect=effect):
                found[name] = failure(model, checkpoint=path)
        else:
            found[name] = failure(model, checkpoint=path)
    return found


def interrupt():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("replicas")
    shardinit.save(net(), root / "ours")
    shardinit.save(net(1), root / "other")
    shardinit.save(with_experts(), root / "experts")
    for name in ("copy", "damaged"):
        shutil.copytree(root / "ours", root / name, copy_function=shutil.copy)
    with open(root / "damaged" / "model.safetensors", "r+b") as file:
        file.seek(-30_000, os.SEEK_END)
        file.write(b"damage")
    for rank in range(4):
        save_file(net(rank).state_dict(), root / f"own{rank}.safetensors")
        save_file(tuned(rank).state_dict(), path := root / f"tuned{rank}.safetensors")
        os.utime(path, (1, 1))
    return root


@pytest.fixture(scope="module")
def found(root):
    by_rank = run_ranks(4, layouts, root)
    return {case: [each[case] for each in by_rank] for case in by_rank[0]}


SIZE = 4 * (301 * 64 + 64 * 33 + 5 * 33)


@pytest.mark.parametrize("layout", ["hsdp", "ddp", "live", "two axes", "copies", "edited"])
def test_replicas_read_each_byte_once_and_get_the_bits_of_one_process(found, root, layout):
    values, read = zip(*found[layout], strict=True)
    assert values == (model_bytes(edited(root / "ours") if layout == "edited" else net()),) * 4
    assert SIZE <= sum(read) <= 1.15 * SIZE + 4 * 4096  # each reads the header
    assert layout == "edited" or max(read) < 0.3 * SIZE + 4096


def test_replicated_experts_are_read_once(found, root):
    values, read = zip(*found["experts"], strict=True)
    assert values == (model_bytes(with_experts()),) * 4
    assert sum(read) <= 1.05 * (root / "experts" / "model.safetensors").stat().st_size + 4 * 4096


def test_stages_and_unverified_files_of_a_ranks_own_are_not_replicas(found):
    for rank in range(4):
        stage = nn.ModuleDict({str(rank % 2): net()[rank % 2]})
        assert found["stages"][rank][0] == model_bytes(stage)
        assert found["own files"][rank][0] == model_bytes(net(rank))
        assert found["alike files"][rank][0] == model_bytes(tuned(rank))


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("other save", shardinit.CheckpointError, "copies of the checkpoint differ"),
        ("damaged", shardinit.CheckpointError, "do not match their checksums"),
        ("read", OSError, "gone"),
        ("copy", OSError, "gone"),
        ("Ctrl-C", KeyboardInterrupt, ""),
    ],
)
def test_replicas_fail_together_and_change_nothing(found, case, kind, words):
    seen = {(raised, words in text, is_meta) for raised, text, is_meta in found[case]}
    assert seen == {(kind, True, True)}


def test_a_rank_of_a_fake_group_reads_for_itself(root):
    with fake_rank(2, 4):
        model = shardinit.defer(net)
        values, _ = loaded(model, checkpoint=root / "ours", process_group=dist.group.WORLD)
    assert values == model_bytes(net())


def on_gpus(path):
    model, used = shardinit.defer(net), set()
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reducing,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as sending,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanging,
    ):
        shardinit.materialize(model, checkpoint=path, device="cuda", process_group=dist.group.WORLD)
        shardinit.save(model, path.parent / f"from{dist.get_world_size()}")
    for name, calls in {"reduce": reducing, "send": sending, "exchange": exchanging}.items():
        used |= {name for call in calls.call_args_list if call.args[0].is_cuda}
    return model_bytes(model), used


@pytest.mark.parametrize("count", [pytest.param(n, marks=pytest.mark.gpu(n)) for n in (1, 2)])
def test_replicas_pass_values_through_nccl_and_save_makes_no_all_to_all_there(root, count):
    expected = model_bytes(net()), {"reduce", "send"}
    assert run_gpu_ranks(count, on_gpus, root / "ours") == [expected] * count
