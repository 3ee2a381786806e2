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


MOVES = 5 + 4  # the old files go aside, and the new ones come in


@pytest.mark.parametrize("move", range(MOVES))
def test_an_error_in_the_last_step_puts_the_old_files_back(tmp_path, move):
    files = write(tmp_path, 1.0, small_files={"config.json": b"old"})
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="No space"):
        rewrite_failing_at(tmp_path, move, fill_the_disk)
    assert contents(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == sorted(files)


@pytest.mark.parametrize("move", [2, 7])
def test_a_kill_in_the_last_step_loses_no_old_file(tmp_path, move):
    write(tmp_path, 1.0, small_files={"config.json": b"old"})
    before = contents(tmp_path)
    with pytest.raises(AssertionError, match="-9"):
        run_alone(rewrite_failing_at, tmp_path, move, die)
    with pytest.raises(CheckpointError):
        open_checkpoint(tmp_path)
    (previous,) = tmp_path.glob(".shardinit-previous-*")
    assert (contents(tmp_path) | contents(previous)).items() >= before.items()
    files = write(tmp_path, 3.0, small_files={"config.json": b"third"}, force=True)
    assert sorted(os.listdir(tmp_path)) == sorted(files)


def test_a_lone_file_beside_the_same_config_is_replaced_in_one_step(tmp_path, monkeypatch):
    def put(weights):
        with staging_in(tmp_path, 0, force=True) as staging:
            staged(staging, "config.json").write_text("same")
            staged(staging, "weights").write_text(weights)
            publish(staging, ["config.json", "weights"], {"weights": ["weights"]})

    put("old")
    real, moves = Path.replace, []
    monkeypatch.setattr(Path, "replace", lambda *a: moves.append(real(*a)))
    put("new")
    assert moves == [tmp_path / "weights"]
    assert contents(tmp_path) == {"config.json": b"same", "weights": b"new"}
