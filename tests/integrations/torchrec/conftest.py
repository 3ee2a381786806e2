"""Four gloo ranks that stay up between tests, since each takes seconds to import TorchRec."""

import importlib.util
import logging
import multiprocessing
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from tests.support.needs import Module
from tests.support.ranks import run_ranks


def pytest_pycollect_makemodule(module_path, parent):
    module = Module.from_parent(parent, path=module_path)
    module.libraries = ["torchrec"]
    module.add_marker(pytest.mark.integration)
    if not torch.__version__.startswith("2.13.") and not importlib.util.find_spec("torchrec"):
        module.add_marker(pytest.mark.skip(reason="the pinned TorchRec needs torch 2.13"))
    return module


def _serve(pipes):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    pipe = pipes[dist.get_rank()]
    while job := pipe.recv():
        function, args = job
        function(*args)
        pipe.send(None)


class _Ranks:
    def __init__(self):
        self.pipes = ()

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
        self.pipes, self.theirs = zip(*(multiprocessing.Pipe() for _ in range(4)), strict=True)
        self.ended, ending = multiprocessing.Pipe()
        thread = ThreadPoolExecutor(1)
        self.running = thread.submit(run_ranks, 4, _serve, self.theirs, timeout=900)
        self.running.add_done_callback(lambda _: ending.close())
        thread.shutdown(wait=False)

    def _send(self, job):
        for pipe in self.pipes:
            pipe.send(job)
        return self.pipes

    def stop(self):
        if self._send(None):
            self.running.result()


@pytest.fixture(scope="package")
def on_ranks():
    """Two hosts of two ranks."""
    ranks = _Ranks()
    yield ranks
    ranks.stop()
