"""What we wrote is verified as it is read, and files of two saves never load together."""

import json
import shutil
import threading

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from transformers import AutoModelForCausalLM

import shardinit
from shardinit import CheckpointError
from shardinit.formats import index, open_checkpoint
from shardinit.storage.files import LocalFile
from tests.support.models import llama
from tests.support.ranks import fake_rank, run_ranks

DAMAGED = r"1\.weight \(.*model\.safetensors\) do not match their checksums.*verify=False"
MIXED = r"different saves.*verify=False"


def layers(dtype=torch.float32):
    return nn.Sequential(*(nn.Linear(6, 10, bias=False, dtype=dtype) for _ in range(2)))


def flip_a_bit(file, at=-101):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x04
    file.write_bytes(data)


@pytest.fixture
def good(tmp_path):
    shardinit.save(layers(), tmp_path / "good")
    return tmp_path / "good"


@pytest.fixture
def bad(good):
    bad = shutil.copytree(good, good.with_name("bad"))
    flip_a_bit(bad / "model.safetensors")
    return bad


def test_the_metadata_is_as_specified_and_depends_only_on_the_weights(tmp_path):
    model = nn.Module()
    model.register_buffer("w", torch.arange(6.0).view(2, 3))
    for name in "ab":
        shardinit.save(model, tmp_path / name)
    first, second = (tmp_path / name / "model.safetensors" for name in "ab")
    assert first.read_bytes() == second.read_bytes()
    with safe_open(first, "pt") as file:
        metadata = file.metadata()
    assert json.loads(metadata["shardinit_sums_v1"]) == {"w": "fafeed35e85f8348"}  # as in the docs
    assert len(bytes.fromhex(metadata["shardinit_save_id"])) == 16
    assert open_checkpoint(first).tensors["w"].checksum.total == 0xFAFEED35E85F8348


def by_option(model, folder, **options):
    shardinit.materialize(model, checkpoint=folder, **options)


def by_load(model, folder, **options):
    shardinit.materialize(shardinit.load(model, folder, **options))


def by_load_file(model, folder, **options):
    def edit(model):
        from safetensors.torch import load_file

        state = load_file(folder / "model.safetensors")
        model.load_state_dict({key: (value.t() * 2).t() / 2 for key, value in state.items()})

    shardinit.defer(edit, model)
    shardinit.materialize(model, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("route", [by_option, by_load, by_load_file])
def test_a_flipped_bit_raises_before_the_model_changes(good, bad, route, dtype):
    route(shardinit.defer(layers, dtype), good)
    model = shardinit.defer(layers, dtype)
    with pytest.raises(CheckpointError, match=DAMAGED):
        route(model, bad)
    assert all(parameter.is_meta for parameter in model.parameters())
    route(model := shardinit.defer(layers, dtype), bad, verify=False)
    assert torch.equal(model[1].weight.float(), load_file(bad / "model.safetensors")["1.weight"])


def test_a_live_load_and_a_streamed_write_verify_too(bad, tmp_path):
    with pytest.raises(CheckpointError, match=DAMAGED) as raised:
        shardinit.load(layers(), bad)
    assert "may now be overwritten" in raised.value.__notes__[0]
    shardinit.load(layers(), bad, verify=False)
    deferred = shardinit.load(shardinit.defer(layers), bad)
    with pytest.raises(CheckpointError, match=DAMAGED):
        shardinit.save(deferred, tmp_path / "out", dtype=torch.half)
    assert not (tmp_path / "out").exists()
    shardinit.save(deferred, tmp_path / "out", verify=False)
    shardinit.load(layers(), tmp_path / "out")


def test_the_torch_ops_give_the_kernels_checksums(good, bad, monkeypatch):
    monkeypatch.setattr("shardinit.kernels.hashing._entry_point", lambda: None)
    by_option(shardinit.defer(layers, torch.float64), good)
    with pytest.raises(CheckpointError, match=DAMAGED):
        by_option(shardinit.defer(layers), bad)


def rows_of(folder, *ranges):
    saved = shardinit.load(shardinit.defer(layers), folder)

    def take(saved):
        rows = torch.cat([saved[1].weight.data[start:stop] for start, stop in ranges])
        return nn.ParameterList([rows])

    return shardinit.defer(take, saved)


def test_overlapping_windows_are_verified_and_a_part_is_not(good, bad):
    shardinit.materialize(rows_of(bad, (0, 9)))
    shardinit.materialize(rows_of(good, (0, 7), (4, 10)))
    with pytest.raises(CheckpointError, match=DAMAGED):
        shardinit.materialize(rows_of(bad, (0, 7), (4, 10)))
    # As many elements as the tensor has, and both of its ends, but not each one once.
    shardinit.materialize(rows_of(good, (0, 5), (2, 4), (7, 10)))


def test_files_of_two_saves_never_load_together(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for folder in old, new:
        shardinit.save(layers(), folder, max_file_mb=0.0001)
    name = "model-00001-of-00002.safetensors"
    shutil.copy(new / name, old)
    with pytest.raises(CheckpointError, match=MIXED):
        shardinit.load(layers(), old)
    shardinit.load(layers(), old, verify=False)
    by_option(shardinit.defer(layers), old, verify=False)
    save_file(load_file(new / name), old / name)  # another tool's file has no id
    assert torch.equal(shardinit.load(layers(), old)[0].weight, load_file(new / name)["0.weight"])


def test_a_load_beside_a_save_is_refused(tmp_path, monkeypatch):
    shardinit.save(layers(), tmp_path, max_file_mb=0.0001)
    real, once = index.open_listed, threading.Lock()

    def open_and_save(*arguments):
        file = real(*arguments)
        if once.acquire(blocking=False):
            shardinit.save(layers(), tmp_path, max_file_mb=0.0001, force=True)
        return file

    monkeypatch.setattr(index, "open_listed", open_and_save)
    with pytest.raises(CheckpointError, match=MIXED):
        shardinit.load(layers(), tmp_path)
    shardinit.load(layers(), tmp_path)


def test_damaged_checksums_are_named(good):
    file = good / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"{\\"0.weight', b'"[\\"0.weight'))
    with pytest.raises(CheckpointError, match=r"checksums in .* are damaged.*verify=False"):
        shardinit.load(layers(), good)
    shardinit.load(layers(), good, verify=False)


def test_from_pretrained_is_verified_by_materialize(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for folder in old, new:
        model = llama()
        nn.init.normal_(model.lm_head.weight)
        shardinit.save(model, folder, max_file_mb=0.01)
    shardinit.materialize(shardinit.defer(AutoModelForCausalLM.from_pretrained, new))
    file = min(new.glob("*.safetensors"))
    shutil.copy(file, old)
    flip_a_bit(file)
    for folder, message in (old, MIXED), (new, "do not match their checksums"):
        model = shardinit.defer(AutoModelForCausalLM.from_pretrained, folder, dtype=torch.bfloat16)
        with pytest.raises(CheckpointError, match=message):
            shardinit.materialize(model)
        shardinit.materialize(model, verify=False)


def test_a_fake_process_group_verifies_nothing(bad):
    with fake_rank(0, 2):
        by_option(shardinit.defer(layers), bad)
        by_option(fully_shard(shardinit.defer(layers)), bad)


def in_every_layout(good, bad):
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))

    def on_two_meshes(model):
        fully_shard(model[0], mesh=line)
        return fully_shard(model, mesh=square)

    def stage(model):
        model[dist.get_rank() // 2] = nn.Identity()
        return fully_shard(model, mesh=square["shard"])

    read, real = [], LocalFile.read_into
    LocalFile.read_into = lambda file, buffer, at: read.append(at) or real(file, buffer, at)
    world = {"process_group": dist.group.WORLD}
    for shard, options in [
        (lambda model: fully_shard(model, mesh=line), {}),
        (lambda model: fully_shard(model, mesh=square, shard_placement_fn=lambda _: Shard(1)), {}),
        (on_two_meshes, {}),
        (lambda model: model, world),
        (stage, world),
    ]:
        counts = []
        for verify in False, True:
            read.clear()
            by_option(shard(shardinit.defer(layers, torch.half)), good, verify=verify, **options)
            counts.append(len(read))
        assert counts[0] == counts[1], "a second read"
        with pytest.raises(CheckpointError, match=DAMAGED):
            by_option(shard(shardinit.defer(layers)), bad, **options)

    def overlapping(folder):
        model = nn.Module()
        model.rows = rows_of(folder, (0, 7), (4, 10))
        return fully_shard(model, mesh=line)

    shardinit.materialize(overlapping(good))
    with pytest.raises(CheckpointError, match=DAMAGED):
        shardinit.materialize(overlapping(bad))
    deferred = fully_shard(shardinit.load(shardinit.defer(layers), bad), mesh=line)
    with pytest.raises(CheckpointError, match=DAMAGED):
        shardinit.save(deferred, good.with_name("out"), max_file_mb=0.0001)


def test_ranks_verify_between_them_in_every_layout(good, bad):
    run_ranks(4, in_every_layout, good, bad)
