"""Models for `tests.cli.models:function` on the command line."""

import os
import signal

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        print("building")
        self.embed = nn.Embedding(13, 6, padding_idx=7)
        self.layers = nn.ModuleList(nn.Linear(6, 6, bias=n != 2) for n in range(5))
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(6, 13, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.arange(5.0), persistent=False)
        self.register_parameter("[bold]x[/red]:smile:", nn.Parameter(torch.rand(3, 2).t()))


def unwritten():
    model = nn.Linear(2, 3)
    model.bias = nn.Parameter(torch.empty(3))
    return model


def counting():
    model = nn.Linear(3, 1)
    model.weight.data.copy_(torch.arange(3))
    nn.init.constant_(model.bias, 3)
    return model


def petabyte():
    return nn.Embedding(2**38, 1024)


def large():
    return nn.Sequential(nn.Embedding(2**17, 1024), nn.Linear(1024, 1024))  # 516 MiB


def by_world_size():
    model = nn.Linear(4, 4)
    nn.init.constant_(model.bias, dist.get_world_size())
    return model


def by_numpy():
    model = nn.Linear(4, 4)
    model.bias.data.copy_(torch.from_numpy(np.random.rand(4)))
    return model


def with_nan():
    model = nn.Linear(4, 4)
    nn.init.constant_(model.bias, torch.nan)
    return model


def killed_on_rank_1():
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return nn.Linear(4, 4)


def broken():
    return nn.Linear({}["width"], 4)


def no_module():
    return 3


def orthogonal():
    layer = nn.Linear(8, 8)
    nn.init.orthogonal_(layer.weight)
    return layer
