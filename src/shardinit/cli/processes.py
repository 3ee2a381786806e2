"""Run a function on gloo ranks of this machine. They meet through a file, and talk on loopback."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from shardinit.cli.output import MISTAKES
from shardinit.errors import Error

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

_T = TypeVar("_T")


def on_ranks(world_size: int, function: Callable[[], _T], preload: Sequence[str]) -> list[_T]:
    """Return `function()` of each rank, or raise `Error` as soon as one fails.

    The ranks fork from a server that has imported `preload`, so torch is imported only once.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    processes: dict[Any, BaseProcess] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (Path(folder, "store"), rank, world_size, function, sender)
                process = context.Process(target=_run_rank, args=arguments, name=f"Rank {rank}")
                process.start()
                processes[receiver] = process
                sender.close()  # so that the rank's death ends the pipe
            return _results(processes)
        finally:
            for started in processes.values():
                started.kill()
                started.join()


def _results(processes: dict[Any, "BaseProcess"]) -> list[Any]:
    """Wait for each process to send its result, and raise at the first death or error."""
    results: dict[Any, Any] = {}
    while waiting := [receiver for receiver in processes if receiver not in results]:
        ready: list[Any] = wait(waiting)
        for receiver in ready:
            process = processes[receiver]
            try:
                results[receiver] = receiver.recv()
            except EOFError:
                process.join()
                hint = " It may have run out of memory." * (process.exitcode == -signal.SIGKILL)
                raise Error(
                    f"{process.name} of {len(processes)} died with code {process.exitcode}.{hint}"
                ) from None
        for result in results.values():  # after the deaths, which make the other ranks fail
            if isinstance(result, Error):
                raise result
    return [results[receiver] for receiver in processes]


def _run_rank(
    store: Path, rank: int, world_size: int, function: Callable[[], object], sender: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the ranks
    os.dup2(sys.stderr.fileno(), 1)  # standard output is for the result
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    np.random.seed()  # forks share these states, and the ranks of a real job would not
    torch.seed()
    try:
        meeting = dist.FileStore(str(store), world_size)
        dist.init_process_group("gloo", store=meeting, rank=rank, world_size=world_size)
        result = function()
        dist.barrier()
    except MISTAKES as error:
        result = Error(str(error))
    except Exception as error:
        result = Error(f"Rank {rank} of {world_size}: {traceback.format_exception_only(error)[-1]}")
    sys.stdout.flush()
    sender.send(result)
