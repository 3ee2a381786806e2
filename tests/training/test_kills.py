"""A kill at any moment loses no finished step, and never leads to a wrong resume.

Each life of a run has a layout of its own. Its state follows from the step's number alone, so every
resume can be checked, whatever layouts came before.
"""

import gc
import itertools
import os
import random
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit
from tests.support.ranks import fake_rank, run_alone
from tests.training.runs import Box
from tests.training.test_layouts import hsdp

LAYOUTS = [(1, None), (1, fully_shard), (2, fully_shard), (2, None), (3, fully_shard), (4, hsdp)]
STEPS_PER_LIFE, CHANGES_PER_LIFE = 2, 100  # the second is roughly the first rank's
_CHANGES = ("os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir")


def _values(step, index, tensor):
    return torch.arange(tensor.numel()).view(tensor.shape) + 1000.0 * step + 100 * index


def _local(values, like):
    if not isinstance(like, dist.tensor.DTensor):
        return values
    return dist.tensor.distribute_tensor(
        values, like.device_mesh, like.placements, src_data_rank=None
    ).to_local()


def _die_at(fuse, folder):
    """Have this process killed just before its change number `fuse` to the file system."""
    changes = itertools.count()

    def count(event, arguments):
        is_ours = event == "open" and str(folder / "run") in str(arguments[0])
        is_change = event in _CHANGES or (is_ours and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and next(changes) == fuse:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)


def _life(folder, lay_out, is_blocking, log):
    """Resume, check, and save more steps."""
    model = shardinit.defer(nn.Linear, 5, 7)
    optimizer = torch.optim.SGD((lay_out or nn.Module.train)(model).parameters(), momentum=0.9)
    box = Box()

    def pairs(step):
        tensors = [*model.parameters()]
        for parameter in model.parameters():
            state = optimizer.state[parameter]
            tensors.append(state.setdefault("momentum_buffer", torch.zeros_like(parameter)))
        for index, tensor in enumerate(tensors):
            local = tensor.to_local() if lay_out else tensor
            yield local, _local(_values(step, index, tensor), tensor)

    state = {"optimizer": optimizer, "box": box}
    with torch.no_grad(), shardinit.Checkpoints(folder / "run", model, state, keep=1) as run:
        start = run.resume(seed=0)
        is_right = not start or (box.value == start and all(torch.equal(*p) for p in pairs(start)))
        log(f"{'resumed' if is_right else 'wrong'} {start}")
        for step in range(start + 1, start + 1 + STEPS_PER_LIFE):
            for local, values in pairs(step):
                local.copy_(values)
            box.value = step
            run.save(step, blocking=is_blocking)
            for local, _ in pairs(step):
                local.fill_(-1)  # training goes on
            run.wait()
            log(f"finished {step}")


def _forked_rank(folder, store, rank, size, lay_out, fuse, is_blocking):
    if pid := os.fork():
        return pid

    def log(line):
        with (folder / "log").open("a") as file:
            file.write(f"{line}\n")

    try:
        if size > 1 or lay_out:
            dist.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
        _die_at(fuse, folder)
        _life(folder, lay_out, is_blocking, log)
        if size > 1:
            dist.barrier()
    except BaseException as error:
        # A rank whose peer has died gets gloo's RuntimeError.
        if type(error) is not RuntimeError and not isinstance(error, dist.DistError):
            log(f"failed {error!r}")
        os._exit(1)
    os._exit(0)


def _kill_many(folder, seed, kills):
    """Run lives, each forked from this warm process, until `kills` of them have been killed."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with fake_rank(0, 1):  # fills torch's caches and imports, so that no life has to
        _life(folder / "warm", fully_shard, True, lambda line: None)
    gc.freeze()
    choices, newest, life = random.Random(seed), 0, 0
    while True:
        life += 1
        size, lay_out = LAYOUTS[life % len(LAYOUTS)] if kills else LAYOUTS[0]
        victim = choices.choice([0, 0, choices.randrange(size)])
        fuse = choices.randrange(4 if victim else CHANGES_PER_LIFE) if kills else None
        is_blocking, log = choices.random() < 0.25, folder / "log"
        log.write_text("")
        store = folder / f"store{life}"
        alive = {
            _forked_rank(
                folder, store, r, size, lay_out, fuse if r == victim else None, is_blocking
            )
            for r in range(size)
        }
        codes = []
        while alive:
            pid, status = os.wait()
            alive.remove(pid)
            codes.append(os.waitstatus_to_exitcode(status))
            if codes[-1]:  # as a launcher does, after a while
                time.sleep(choices.random() * 0.02)
                for other in alive:
                    os.kill(other, signal.SIGKILL)
        lines = [line.split(" ", 1) for line in log.read_text().splitlines()]
        where = f"seed {seed}, life {life}: {lines}, {codes}"
        assert {word for word, _ in lines} <= {"resumed", "finished"}, where
        starts = {int(step) for word, step in lines if word == "resumed"}
        assert len(starts) <= 1, where
        assert min(starts, default=newest) >= newest, where
        newest = max([newest, *(int(step) for _, step in lines)])
        assert fuse is not None or not any(codes), where
        if not kills:
            return life, newest, sorted(path.name for path in (folder / "run").iterdir())
        kills -= any(codes)
        assert not any(codes) or -signal.SIGKILL in codes, where


@pytest.mark.parametrize(
    ("seed", "kills"),
    [(0, 5), *(pytest.param(seed, 100, marks=pytest.mark.sweep) for seed in range(1, 11))],
)
def test_seeded_kills_lose_no_finished_step(tmp_path, seed, kills):
    _, newest, names = run_alone(_kill_many, tmp_path, seed, kills, timeout=590)
    assert names == [".lock", f"step-{newest:08}"]
