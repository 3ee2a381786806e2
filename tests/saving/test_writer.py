"""The writer, read back by the safetensors library."""

import json
import logging
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from shardinit.formats.safetensors_reader import DTYPES
from shardinit.ranks import Ranks
from shardinit.saving import Folder, writer
from shardinit.sources import in_memory, unreadable
from tests.support.bits import same_bits
from tests.support.ranks import run_alone, run_ranks


def entries(tensors):
    return [in_memory(key, tensor) for key, tensor in tensors.items()]


def write(folder, value, count=3, small_files=(), metadata=(), **options):
    tensors = {f"w{n}": torch.full((1000,), value) for n in range(count)}
    wanted = Folder(
        entries(tensors), dict(small_files), metadata=dict(metadata), is_always_indexed=True
    )
    return writer.write([wanted], folder, max_file_bytes=4000, **options).names


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_every_dtype_and_shape_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 16)
    tensors = {
        code: torch.randint(
            2 if code == "BOOL" else 256, (3, 5 * dtype.itemsize), dtype=torch.uint8
        ).view(dtype)
        for code, dtype in DTYPES.items()
    }
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), "é": torch.rand(4, 3).t()}
    written = []
    files = writer.write(
        [Folder(entries(tensors))], tmp_path, max_file_bytes=200, progress=written.append
    ).names

    index = json.loads((tmp_path / files[-1]).read_text())
    assert sorted(files) == sorted(os.listdir(tmp_path))
    assert len(files) > 4
    assert (
        index["metadata"]["total_size"] == sum(written) == sum(t.nbytes for t in tensors.values())
    )
    ours = open_checkpoint(tmp_path).tensors
    for key, tensor in tensors.items():
        assert same_bits(load_file(tmp_path / index["weight_map"][key])[key], tensor), key
        if tensor.ndim == 2 and tensor.numel():
            window = torch.empty(2, 2, dtype=tensor.dtype)
            ours[key].read_(window, (1, 1))
            expected = tensor.contiguous().view(torch.uint8).unflatten(1, (-1, tensor.itemsize))
            assert torch.equal(window.view(torch.uint8), expected[1:3, 1:3].flatten(1)), key


def test_an_export_in_a_later_format_is_refused(tmp_path):
    write(tmp_path, 1.0, metadata={"shardinit_format": "2"})
    with pytest.raises(CheckpointError, match=r"in format 2.*Upgrade shardinit"):
        open_checkpoint(tmp_path)


def test_force_replaces_the_weights_and_nothing_else(tmp_path):
    write(tmp_path, 1.0)
    (tmp_path / "tokenizer.json").write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="--force"):
        write(tmp_path, 2.0)
    assert contents(tmp_path) == before
    files = write(tmp_path, 2.0, count=2, force=True)
    assert sorted(os.listdir(tmp_path)) == sorted([*files, "tokenizer.json"])
    assert load_file(tmp_path / files[0])["w0"][0] == 2


def test_force_deletes_only_what_the_index_names_and_the_standard_names(tmp_path):
    theirs = [
        "model-best-of-run.safetensors",
        "model-3-of-10.safetensors",
        "model-00001-of-00002.fp16.safetensors",
        "model.fp16-00001-of-00002.safetensors",
        "notes.txt",
    ]
    (folder := tmp_path / "run").mkdir()
    for name in [
        *theirs,
        "part1.safetensors",
        "model-00009-of-00009.safetensors",
        "../b.safetensors",
    ]:
        (folder / name).touch()
    homes = {"a": "part1.safetensors", "b": "../b.safetensors", "c": "notes.txt"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    files = write(folder, 1.0, force=True)
    assert sorted(os.listdir(folder)) == sorted([*files, *theirs])
    assert (tmp_path / "b.safetensors").exists()
    (folder / files[-1]).write_text("{ a broken index")
    files = write(folder, 1.0, count=2, force=True)
    assert sorted(os.listdir(folder)) == sorted([*files, *theirs])


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_new_files_have_the_permissions_of_those_that_they_replace(tmp_path, mode):
    def modes(paths):
        return {path.stat().st_mode & 0o777 for path in paths}

    for name, own in {"model.safetensors": mode, "config.json": 0o640}.items():
        (tmp_path / name).touch()
        (tmp_path / name).chmod(own)
    (tmp_path / "usual").touch()
    staged = set()
    files = write(
        tmp_path,
        1.0,
        small_files={"config.json": b"{}", "new.json": b"{}"},
        force=True,
        progress=lambda _: staged.update(modes(tmp_path.glob(".*/model*"))),
    )
    assert staged == {0o600}
    assert modes(tmp_path / name for name in files[2:]) == {mode}
    assert modes([tmp_path / "config.json"]) == {0o640}
    assert modes([tmp_path / "new.json"]) == modes([tmp_path / "usual"])


def test_what_is_written_and_deleted_is_logged(tmp_path, caplog):
    write(tmp_path, 1.0, count=2)
    with caplog.at_level(logging.INFO, "shardinit"):
        write(tmp_path, 2.0, count=1, force=True)
    index, old = "model.safetensors.index.json", "model-0000{}-of-00002.safetensors"
    assert caplog.messages[-3:] == [
        f"Replaced in {tmp_path}: {index}.",
        f"Deleted from {tmp_path}: {old.format(1)}, {old.format(2)}.",
        f"Wrote 1 tensors (4000 bytes) to {tmp_path}: model-00001-of-00001.safetensors, {index}.",
    ]


def write_on_a_thread(folder):
    """Every rank can read these tensors alone, as it can a deferred model's."""
    ranks, read = Ranks((dist.new_group(backend="gloo"),)), []
    weights = entries({"a": torch.full((4,), 0.5), "b": torch.full((4,), 1.5)})
    halves = [replace(tensor, dtype=torch.bfloat16) for tensor in weights]
    folders = [Folder(halves), Folder(weights, {"step.bin": b"\xff"}, stem="optimizer")]
    options = {"max_file_bytes": 16, "ranks": ranks, "progress": read.append}
    with ThreadPoolExecutor(1) as thread:
        broken = [*folders, Folder([unreadable("c", (1,), "Broken.")], stem="last")]
        with pytest.raises(CheckpointError, match="Broken"):
            thread.submit(writer.write, broken, folder, **options).result()
        dist.barrier()
        assert not folder.exists()
        dist.barrier()
        read.clear()
        written = thread.submit(writer.write, folders, folder, **options)
        dist.barrier()  # the default group stays free
        written.result()
    return sum(read)


def test_ranks_share_the_files_of_several_stems_in_one_commit(tmp_path):
    folder = tmp_path / "out"
    assert run_ranks(2, write_on_a_thread, folder) == [32, 16]
    assert (folder / "step.bin").read_bytes() == b"\xff"
    half = load_file(folder / "model.safetensors")["b"]
    assert same_bits(half, torch.full((4,), 1.5, dtype=torch.bfloat16))
    full = open_checkpoint(folder / "optimizer.safetensors.index.json").tensors["b"].read()
    assert same_bits(full, torch.full((4,), 1.5))


def test_a_url_is_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=r"s3:/bucket/run is a URL"):
        write(Path("s3://bucket/run?sig=SECRET"), 1.0)
    assert not os.listdir(tmp_path)


def write_past_a_size_limit(folder):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
    with pytest.raises(CheckpointError, match="Cannot write"):
        write(folder, 2.0, force=True)


def test_a_failed_write_leaves_what_was_there(tmp_path):
    run_alone(write_past_a_size_limit, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    files = write(tmp_path, 1.0)
    before = contents(tmp_path)
    run_alone(write_past_a_size_limit, tmp_path)
    assert contents(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == sorted(files)


def die_in_the_last_file(folder):
    steps = iter([int, int, lambda: os.kill(os.getpid(), signal.SIGKILL)])
    write(folder, 2.0, small_files={"config.json": b"{}"}, progress=lambda _: next(steps)())


def test_a_kill_leaves_nothing_to_load_and_does_not_block_the_next_try(tmp_path):
    with pytest.raises(AssertionError, match=r"exit codes \[-9\]"):
        run_alone(die_in_the_last_file, tmp_path)
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} == {".partial"}
    with pytest.raises(CheckpointError, match="holds no checkpoint"):
        open_checkpoint(tmp_path)
    files = write(tmp_path, 1.0)
    assert sorted(os.listdir(tmp_path)) == sorted(files)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.empty(2**58, device="meta"), "free"),
        (
            torch.empty(2, dtype=torch.complex128),
            r"cannot store the dtypes of w \(torch.complex128",
        ),
    ],
)
def test_what_cannot_be_written_is_refused_first(tmp_path, tensor, message):
    with pytest.raises(CheckpointError, match=message):
        writer.write([Folder(entries({"w": tensor}))], tmp_path / "new")
    assert not (tmp_path / "new").exists()
