"""Small runs, and their whole state as bytes."""

import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

import shardinit
from tests.support.bits import bytes_of, model_bytes


class Noisy(nn.Module):
    """Has dropout, statistics of each rank's own, a tie, an unused layer and a hidden counter."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(11, 6)
        self.body = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3))
        self.head, self.unused = nn.Linear(6, 11, bias=False), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("calls", torch.ones(()), persistent=False)

    def forward(self, tokens):
        self.calls += 1
        hidden = self.body(self.embed(tokens)) / self.calls.item()
        return nn.functional.cross_entropy(self.head(hidden), tokens)


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def seed_all(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def batch():
    """Tokens that depend on all three generators."""
    return (torch.randint(11, (8,)) + np.random.randint(11) + random.randrange(11)) % 11


def as_bytes(value):
    def described(tensor):
        return (
            tensor.dtype,
            tensor.shape,
            bytes_of(tensor.to_dense() if tensor.is_sparse else tensor),
        )

    return tree_map_only(torch.Tensor, described, value)


def state_of(model, optimizer):
    names = {parameter: name for name, parameter in model.named_parameters()}
    moments = {names[p]: as_bytes(optimizer.state[p]) for p in names if optimizer.state.get(p)}
    options = [
        {k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups
    ]
    return {"model": model_bytes(model), "moments": moments, "options": as_bytes(options)}


def job(
    folder,
    stop,
    *,
    build=Noisy,
    lay_out=lambda model: model,
    make=lambda model: torch.optim.AdamW(model.parameters(), 0.05),
    before=lambda model, optimizer, step: None,
    loss=lambda model: model(batch()),
    more=(),
    resume=(),
    **options,
):
    """Resume, train until `stop`, and save each step. Return the first step and the last state."""
    seed_all(dist.get_rank() if dist.is_initialized() else 0)
    model = lay_out(shardinit.defer(build))
    optimizer = make(model)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    state = {"optimizer": optimizer, "schedule": schedule, **dict(more)}

    def closure():
        optimizer.zero_grad()
        (value := loss(model)).backward()
        return value

    with shardinit.Checkpoints(folder, model, state, **options) as run:
        start = run.resume(seed=0, **dict(resume))
        for step in range(start, stop):
            before(model, optimizer, step)
            optimizer.step(closure)
            schedule.step()
            run.save(step + 1)
        return start, state_of(
            getattr(model, "module", model), getattr(optimizer, "optim", optimizer)
        )


def assert_resumes_exactly(folder, at=2, stop=4, **options):
    _, expected = job(folder / "unbroken", stop, **options)
    job(folder / "stopped", at, **options)
    assert job(folder / "stopped", stop, **options) == (at, expected)
    return expected
