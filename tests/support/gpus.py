"""Run a function in fresh processes that may use GPUs. A forked one may not."""

import os
import pickle
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def run_gpu_ranks(world_size, function, *args, bind=False, timeout=240):
    """Return `function(*args)` of each NCCL rank. With `bind`, the group gets a `device_id`.

    As under torchrun, LOCAL_RANK is set, and no device is selected.
    """
    return _spawn(world_size, (world_size, bind), function, args, timeout)


def run_gpu_alone(function, *args, timeout=240):
    """Return `function(*args)` of a fresh process with no process group."""
    return _spawn(1, None, function, args, timeout)[0]


def _spawn(count, group, function, args, timeout):
    with tempfile.TemporaryDirectory() as folder:
        job = (folder, group, function, args)
        context = torch.multiprocessing.spawn(_child, job, nprocs=count, join=False)
        deadline = time.monotonic() + timeout
        try:
            while not context.join(timeout=1):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"ranks still running after {timeout} s")
        finally:
            for process in context.processes:
                process.kill()
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _child(rank, folder, group, function, args):
    if group is not None:
        world_size, bind = group
        os.environ.update(LOCAL_RANK=str(rank), NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group(
            "nccl",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=world_size,
            timeout=timedelta(seconds=180),
            device_id=torch.device("cuda", rank) if bind else None,
        )
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args)))
    if group is not None:
        # Not a barrier, which would pick a GPU for a rank that has used none.
        while len(list(Path(folder).glob("[0-9]*"))) < world_size:
            time.sleep(0.05)
        dist.destroy_process_group()
