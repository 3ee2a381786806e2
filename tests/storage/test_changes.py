"""Files that change after they were opened, and ranks whose copies differ."""

import gc
import os
import pickle
import resource
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save, save_file
from torch import nn

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from shardinit.materializing.same_files import check_same_files
from shardinit.ranks import Ranks
from tests.support.ranks import run_alone, run_ranks


def state(value):
    return {"weight": torch.full((4, 4), value), "bias": torch.full((4,), value)}


def loaded(path):
    return shardinit.load(shardinit.defer(nn.Linear, 4, 4), path)


@pytest.fixture
def path(tmp_path):
    save_file(state(1.0), path := tmp_path / "model.safetensors")
    return path


def replace(path):
    save_file(state(2.0), path.with_name("next"))
    os.replace(path.with_name("next"), path)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(save(state(2.0)))


def overwrite_keeping_times(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        replace,
        os.unlink,
        lambda p: p.chmod(0o400),
        lambda p: p.chmod(p.stat().st_mode),
        lambda p: os.chown(p, os.getuid(), os.getgid()),
        lambda p: os.link(p, f"{p}.backup"),
    ],
)
def test_an_open_file_keeps_its_values(path, change):
    model = loaded(path)
    change(path)
    shardinit.materialize(model)
    torch.testing.assert_close(dict(model.state_dict()), state(1.0))


@pytest.mark.parametrize(
    "change", [overwrite, overwrite_keeping_times, lambda p: os.truncate(p, 9)]
)
def test_a_file_that_is_written_to_is_refused(path, change):
    model = loaded(path)
    change(path)
    with pytest.raises(CheckpointError, match="changed while it was being loaded"):
        shardinit.materialize(model)
    assert shardinit.is_deferred(model)


def test_files_of_equal_size_time_and_header_are_one_copy(tmp_path):
    """So is one file on a FUSE mount, which has another inode and ctime on each node."""

    def stamp(name, middle="m", time=1):
        keys = [f"a{n}" for n in range(200)] + [middle] + [f"z{n}" for n in range(200)]
        save_file({key: torch.zeros(4) for key in keys}, path := tmp_path / f"{name}.safetensors")
        os.utime(path, (time, time))
        return open_checkpoint(path).tensors["a0"].stamp

    assert stamp("first") == stamp("copy")
    assert len({stamp("first"), stamp("later", time=2), stamp("renamed", middle="n")}) == 3


def test_a_write_between_two_reads_is_refused(path):
    model, preadv = loaded(path), os.preadv
    with (
        mock.patch("os.preadv", lambda *arguments: (preadv(*arguments), overwrite(path))[0]),
        pytest.raises(CheckpointError, match="changed while"),
    ):
        shardinit.materialize(model)


def test_a_pickled_model_stands_for_one_version_of_its_file(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    data = pickle.dumps(loaded(path.name))
    monkeypatch.chdir("..")
    shardinit.materialize(model := pickle.loads(data))
    torch.testing.assert_close(dict(model.state_dict()), state(1.0))
    replace(path)
    with pytest.raises(CheckpointError, match="changed while"):
        shardinit.materialize(pickle.loads(data))
    path.unlink()
    with pytest.raises(CheckpointError, match="must stay in place"):
        shardinit.materialize(pickle.loads(data))


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing")
def test_a_second_save_into_torchs_folder_is_refused(tmp_path):
    dcp.save(state(1.0), checkpoint_id=tmp_path, no_dist=True)
    model = loaded(tmp_path)
    dcp.save(state(2.0), checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(CheckpointError, match="changed while"):
        shardinit.materialize(model)


def test_a_file_is_opened_once_and_closes_with_the_load(path):
    gc.collect()
    descriptors = len(os.listdir("/dev/fd"))
    with mock.patch("os.open", wraps=os.open) as opening:
        shardinit.materialize(_model := loaded(path))
    assert Counter(call.args[0] for call in opening.call_args_list)[str(path)] == 1
    gc.collect()
    assert len(os.listdir("/dev/fd")) <= descriptors


def load_under_a_low_limit(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
    model = shardinit.defer(lambda: nn.ParameterList(torch.empty(1) for _ in range(200)))
    shardinit.materialize(model, checkpoint=folder)
    return [int(parameter) for parameter in model]


def test_more_files_than_may_be_open(tmp_path):
    for number in range(200):
        save_file(
            {str(number): torch.full((1,), float(number))}, tmp_path / f"{number}.safetensors"
        )
    assert run_alone(load_under_a_low_limit, tmp_path) == list(range(200))


def compare_copies(root):
    """What the check says and reads, for copies that stand in each relation."""
    rank, ranks = dist.get_rank(), Ranks((dist.group.WORLD,))

    def outcome(*paths, keys=("body", "head")):
        tensors = [open_checkpoint(root / path).tensors[key] for path in paths for key in keys]
        with mock.patch("os.preadv", wraps=os.preadv) as reading:
            try:
                check_same_files(tensors, ranks)
            except CheckpointError as error:
                return str(error)
        return sum(len(call.args[1][0]) for call in reading.call_args_list)

    outcomes = {
        "one file": outcome("a.safetensors"),
        "stages": outcome("a.safetensors", keys=[("body", "head", "head")[rank]]),
        "caches": outcome(f"cache{rank}/snapshots/main"),
        "copies": outcome(("a.safetensors", "a.safetensors", "copy.safetensors")[rank]),
        "formats": outcome(("a.safetensors", "a.pt", "copy.safetensors")[rank]),
        "body": outcome(("a.safetensors", "a.safetensors", "body.safetensors")[rank]),
        "teacher": outcome(("a.pt", "head.safetensors", "a.pt")[rank], "a.safetensors"),
    }
    model = shardinit.shard(shardinit.defer(lambda: nn.ParameterDict({"head": torch.zeros(3, 3)})))
    with pytest.raises(CheckpointError, match="copies of the checkpoint differ"):
        shardinit.materialize(model, checkpoint=root / ("a.pt", "a.pt", "head.safetensors")[rank])
    return outcomes


def test_ranks_compare_their_copies_only_if_they_have_several(tmp_path):
    tensors = {"body": torch.randn(512, 1024), "head": torch.randn(3, 3)}
    save_file(tensors, tmp_path / "a.safetensors")
    torch.save(tensors, tmp_path / "a.pt")
    shutil.copy(tmp_path / "a.safetensors", tmp_path / "copy.safetensors")
    for key, index in {"body": (333, 777), "head": (2, 1)}.items():
        (edited := tensors[key].clone())[index] += 1
        save_file(tensors | {key: edited}, tmp_path / f"{key}.safetensors")
    for rank in range(3):
        for folder in ("blobs", "snapshots/main"):
            (tmp_path / f"cache{rank}" / folder).mkdir(parents=True)
        shutil.copy(tmp_path / "a.safetensors", tmp_path / f"cache{rank}/blobs/{'e' * 64}")
        link = tmp_path / f"cache{rank}/snapshots/main/model.safetensors"
        link.symlink_to(f"../../blobs/{'e' * 64}")

    by_rank = run_ranks(3, compare_copies, tmp_path)
    seen = {case: [outcomes[case] for outcomes in by_rank] for case in by_rank[0]}
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert seen["one file"] == seen["stages"] == seen["caches"] == [0, 0, 0]
    assert seen["copies"][0] + seen["copies"][1] == seen["copies"][2] == size
    assert min(seen["formats"]) >= size
    assert all("values of body (ranks 0 and 2):" in message for message in seen["body"])
    assert all("values of head (ranks 0 and 1):" in message for message in seen["teacher"])
