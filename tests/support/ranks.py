"""Run a function on real gloo ranks, or as one rank of a fake process group."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])


def run_ranks(world_size, function, *args, timeout=240):
    """Return `function(*args)` of each gloo rank. `function` is defined at a module's top level."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            (_as_rank, (folder, rank, world_size, function, args)) for rank in range(world_size)
        ]
        return _run(jobs, Path(folder), timeout)


def run_alone(function, *args, timeout=240):
    """Return `function(*args)` of a fresh process with no process group."""
    with tempfile.TemporaryDirectory() as folder:
        return _run([(function, args)], Path(folder), timeout)[0]


class StandingRanks:
    """Gloo ranks that stay up between tests, for a library that takes seconds to import."""

    def __init__(self, world_size, set_up):
        self.world_size, self.set_up, self.pipes = world_size, set_up, ()

    def __call__(self, function, *args):
        """Run `function(*args)` on every rank. If it raises on one, all are replaced."""
        if not self.pipes:
            self._start()
        waiting = set(self._send((function, args)))
        while waiting:
            for pipe in wait([*waiting, self.ended]):
                if pipe is self.ended:
                    self.pipes = ()
                    self.running.result()
                waiting.remove(pipe)
                pipe.recv()

    def _start(self):
        pairs = (multiprocessing.Pipe() for _ in range(self.world_size))
        self.pipes, self.theirs = zip(*pairs, strict=True)
        self.ended, ending = multiprocessing.Pipe()
        thread = ThreadPoolExecutor(1)
        self.running = thread.submit(
            run_ranks, self.world_size, _serve, self.set_up, self.theirs, timeout=900
        )
        self.running.add_done_callback(lambda _: ending.close())
        thread.shutdown(wait=False)

    def _send(self, job):
        for pipe in self.pipes:
            pipe.send(job)
        return self.pipes

    def stop(self):
        if self._send(None):
            self.running.result()


def _serve(set_up, pipes):
    set_up()
    pipe = pipes[dist.get_rank()]
    while job := pipe.recv():
        function, args = job
        function(*args)
        pipe.send(None)


@contextlib.contextmanager
def fake_rank(rank, world_size):
    """Be one rank of a process group whose collectives do nothing."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # it would hand an equal mesh of this rank to the next test


def _as_rank(folder, rank, world_size, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store",
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=180),
    )
    result = function(*args)
    dist.barrier()
    return result


def _child(path, function, args):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    try:
        path.write_bytes(pickle.dumps(function(*args)))
    except BaseException:
        path.with_suffix(".error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def _run(jobs, folder, timeout):
    paths = [folder / f"{rank}.result" for rank in range(len(jobs))]
    processes = [
        _CONTEXT.Process(target=_child, args=(path, *job))
        for path, job in zip(paths, jobs, strict=True)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + timeout
    try:
        while running := [p.sentinel for p in processes if p.exitcode is None]:
            if any(p.exitcode for p in processes):
                break
            if not wait(running, max(0, deadline - time.monotonic())):
                raise TimeoutError(f"ranks still running after {timeout} s")
        codes = [p.exitcode for p in processes]
    finally:
        for process in processes:
            process.kill()
            process.join()
    if any(codes):
        errors = [f"rank {p.stem}: {p.read_text()}" for p in sorted(folder.glob("*.error"))]
        raise AssertionError("\n".join([f"exit codes {codes}", *errors]))
    return [pickle.loads(path.read_bytes()) for path in paths]
