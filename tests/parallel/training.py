"""Train for a few steps on some ranks' share of a batch, or in one process on all of it."""

import torch
import torch.distributed as dist

import shardinit
from shardinit.model.paths import canonical
from tests.parallel.models import VOCAB
from tests.support.bits import whole

ROWS, MAX_NORM = 8, 0.05


def batch(step, rank=0, ranks=1):
    tokens = torch.randint(1, VOCAB, (ROWS, 5), generator=torch.Generator().manual_seed(step))
    tokens[step, 0] = 0
    return tokens.chunk(ranks)[rank]


def optimiser_for(model, **options):
    # On meshes of several axes, torch takes seconds to find the placements of a foreach step.
    options = options or {"foreach": not dist.is_initialized() or dist.get_world_size() < 4}
    # With a tiny epsilon, Adam turns the rounding in a near-zero gradient into a whole step.
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4, weight_decay=0.1, **options)


def train(
    model, optimiser, steps, rank=0, ranks=1, *, clip=shardinit.clip_grad_norm_, micro=1, sync=True
):
    """What a test compares: losses, norms, the first gradients and the last parameters."""
    seen = {"losses": [], "norms": []}
    for step in steps:
        total = 0
        for index, tokens in enumerate(batch(step, rank, ranks).chunk(micro)):
            if not sync:
                model.set_requires_gradient_sync(index == micro - 1)
            loss = model(tokens) / micro
            loss.backward()
            total += loss.item()
        if "grads" not in seen:
            seen["grads"] = {
                canonical(name): whole(parameter.grad).clone()
                for name, parameter in model.named_parameters()
                if parameter.grad is not None
            }
        seen["losses"].append(total)
        seen["norms"].append(clip(model.parameters(), MAX_NORM).item())
        optimiser.step()
        optimiser.zero_grad()
    return seen | {"parameters": {canonical(n): whole(p) for n, p in model.named_parameters()}}


def train_alone(model, steps=range(3)):
    seen = train(model, optimiser_for(model), steps, clip=torch.nn.utils.clip_grad_norm_)
    assert min(seen["norms"]) > MAX_NORM, "the clipping must bite"
    return seen


def assert_same_training(by_rank, expected, tolerance=2e-5):
    close = {"atol": tolerance, "rtol": 10 * tolerance}
    losses = torch.tensor([seen["losses"] for seen in by_rank]).mean(0)
    torch.testing.assert_close(losses, torch.tensor(expected["losses"]), **close)
    for seen in by_rank:
        for part in ("grads", "norms", "parameters"):
            torch.testing.assert_close(seen[part], expected[part], **close)
