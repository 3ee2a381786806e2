"""A folder changes all at once, and has one writer at a time."""

import errno
import fcntl
import itertools
import os
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from shardinit.storage.staging import publish, staged, staging_in
from tests.saving.test_writer import contents, write
from tests.support.ranks import run_alone


def second_write_is_refused(folder, force):
    with pytest.raises(CheckpointError, match="Another process is writing"):
        write(folder, 2.0, force=force)


@pytest.mark.parametrize("force", [False, True])
def test_a_second_writer_is_refused_and_leaves_the_first_alone(tmp_path, force):
    steps = iter([int, lambda: run_alone(second_write_is_refused, tmp_path, force), int])
    files = write(tmp_path, 1.0, progress=lambda _: next(steps)())
    assert sorted(os.listdir(tmp_path)) == sorted(files)
    assert load_file(tmp_path / files[0])["w0"][0] == 1


def test_without_locks_nothing_of_another_writer_is_deleted(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with staging_in(tmp_path, 0, force=False) as other:
        write(tmp_path, 1.0)
        assert other.exists()


def rewrite_failing_at(folder, move, fail):
    real, moves = Path.replace, itertools.count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", lambda *a: fail() if next(moves) == move else real(*a))
        write(folder, 2.0, count=2, small_files={"config.json": b"new"}, force=True)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def refuse(*_, **__):
    raise OSError(errno.EOPNOTSUPP, "Operation not supported")


@pytest.mark.parametrize("lacks", [(), ("link",), ("link", "symlink")])
def test_an_error_in_the_last_step_leaves_the_old_model_or_is_no_failure(
    tmp_path, lacks, monkeypatch
):
    for name in lacks:
        monkeypatch.setattr(os, name, refuse)
    failures = 0
    for move in range(0, 22, 3):
        files = write(folder := tmp_path / str(move), 1.0, small_files={"config.json": b"old"})
        before = contents(folder)
        try:
            rewrite_failing_at(folder, move, fill_the_disk)
        except CheckpointError:
            failures += 1
            assert contents(folder) == before
            assert sorted(os.listdir(folder)) == sorted(files)
            assert not any(path.is_symlink() for path in folder.iterdir())
        else:
            assert (folder / "config.json").read_bytes() == b"new"
            assert open_checkpoint(folder).tensors["w1"].read()[0] == 2
    assert 3 <= failures < 8


def rewrite_without_links_and_die(folder, move):
    os.symlink = refuse
    rewrite_failing_at(folder, move, die)


@pytest.mark.parametrize("move", [3, 8])
def test_without_links_a_kill_in_the_last_step_loses_no_old_file(tmp_path, move):
    write(tmp_path, 1.0, small_files={"config.json": b"old"})
    before = contents(tmp_path)
    with pytest.raises(AssertionError, match="-9"):
        run_alone(rewrite_without_links_and_die, tmp_path, move)
    with pytest.raises(CheckpointError):
        open_checkpoint(tmp_path)
    (previous,) = tmp_path.glob(".shardinit-previous-*")
    assert (contents(tmp_path) | contents(previous)).items() >= before.items()
    files = write(tmp_path, 3.0, small_files={"config.json": b"third"}, force=True)
    assert sorted(os.listdir(tmp_path)) == sorted(files)


def test_links_to_old_files_elsewhere_are_replaced_and_their_targets_stay(tmp_path):
    files = write(tmp_path / "blobs", 1.0)
    before = contents(tmp_path / "blobs")
    (folder := tmp_path / "snapshot").mkdir()
    for name in files:
        (folder / name).symlink_to(f"../blobs/{name}")
    write(folder, 2.0, force=True)
    assert load_file(folder / files[0])["w0"][0] == 2
    assert contents(tmp_path / "blobs") == before


def test_a_new_volume_that_reports_no_size_takes_a_model(tmp_path, monkeypatch):
    (tmp_path / "lost+found").mkdir()
    no_size = os.statvfs_result((512, 512, 0, 0, 0, 0, 0, 0, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: no_size)
    assert sorted([*write(tmp_path, 1.0), "lost+found"]) == sorted(os.listdir(tmp_path))


def test_a_mount_without_rename_is_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", refuse)
    read = []
    with pytest.raises(CheckpointError, match=r"cannot rename.*local disk"):
        write(tmp_path / "new", 1.0, progress=read.append)
    assert not read
    assert not os.listdir(tmp_path)


def test_a_folder_that_nfs_remembers_as_not_found_opens(tmp_path, monkeypatch):
    write(folder := tmp_path / "run", 1.0)
    not_found, real_stat, real_scandir = {str(folder)}, os.stat, os.scandir

    def stat(path, **options):
        if str(path) in not_found:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        return real_stat(path, **options)

    def scandir(path):
        not_found.difference_update([p for p in not_found if os.path.dirname(p) == str(path)])
        return real_scandir(path)

    monkeypatch.setattr(os, "stat", stat)
    monkeypatch.setattr(os, "scandir", scandir)
    assert not os.path.exists(folder)
    assert open_checkpoint(folder).tensors["w0"].read()[0] == 1


def test_a_lone_file_beside_the_same_config_is_replaced_in_one_step(tmp_path, monkeypatch):
    def put(weights):
        with staging_in(tmp_path, 0, force=True) as staging:
            staged(staging, "config.json").write_text("same")
            staged(staging, "weights").write_text(weights)
            publish(staging, ["config.json", "weights"], {"weights": ["weights"]}, force=True)

    put("old")
    real, moves = Path.replace, []
    monkeypatch.setattr(Path, "replace", lambda *a: moves.append(real(*a)))
    put("new")
    assert [move for move in moves if move.parent == tmp_path] == [tmp_path / "weights"]
    assert contents(tmp_path) == {"config.json": b"same", "weights": b"new"}
