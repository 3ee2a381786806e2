"""Each rank uses its own GPU, though the script never calls `set_device`."""

import os

import pytest
import torch
import torch.distributed as dist

import shardinit
from shardinit.ranks import Ranks, rank_device
from tests.support.gpus import run_gpu_ranks


def test_the_cpu_is_every_ranks_device(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert rank_device("cpu") == torch.device("cpu")


def collectives(source):
    rank, ranks = dist.get_rank(), Ranks((dist.group.WORLD,))
    other = torch.device("cuda", 1 - rank)
    if source == "argument":
        ranks = ranks.on(other)
    elif source == "warmup":
        shardinit.warmup(other)
    elif source == "set_device":
        torch.cuda.set_device(other)
    elif source == "barrier":
        dist.barrier()
    elif source == "bound":
        os.environ["LOCAL_RANK"] = "0"
    gathered, total = ranks.gather(rank), ranks.sum(torch.tensor([rank + 1])).item()
    return gathered, total, rank_device("cuda").index, torch.cuda.current_device()


@pytest.mark.gpu(2)
@pytest.mark.parametrize(
    "source", ["local rank", "barrier", "bound", "argument", "warmup", "set_device"]
)
def test_collectives_and_a_bare_cuda_use_the_ranks_device(source):
    indices = [0, 1] if source in ("local rank", "barrier", "bound") else [1, 0]
    expected = [([(0, 0), (1, 1)], 3, index, index) for index in indices]
    assert run_gpu_ranks(2, collectives, source, bind=source == "bound") == expected


def _materialized_on():
    shardinit.materialize(model := shardinit.defer(torch.nn.Linear, 2, 2), seed=0, device="cuda")
    return model.weight.device.index, torch.cuda.current_device()


@pytest.mark.gpu(2)
def test_a_model_that_is_not_sharded_goes_to_the_ranks_device():
    assert run_gpu_ranks(2, _materialized_on) == [(0, 0), (1, 1)]
