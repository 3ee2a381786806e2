"""Random constructors. Draws have keys of their own, so torch can run them on whole tensors."""

import random

import torch

from shardinit import Key, init


def run_program(seed, *, start=None):
    """Three tensors after random writes. `start(shape)` makes each; else it is drawn."""
    rng = random.Random(seed)
    keys = (Key(seed, str(number)) for number in range(1000))
    tensors = []
    for _ in range(3):
        shape = [rng.choice([1, 2, 3, 5, 6, 8, 12]) for _ in range(rng.randint(1, 3))]
        tensors.append(start(shape) if start else init.normal_(torch.empty(shape), key=next(keys)))
    for _ in range(rng.randint(1, 12)):
        out = random_view(rng, rng.choice(tensors))
        other = _resembling(rng, out, rng.choice(tensors))
        rng.choice(_WRITES if start is None else _LOCAL_WRITES)(rng, out, other, next(keys))
    return [random_view(rng, tensor) if rng.random() < 0.3 else tensor for tensor in tensors]


def random_view(rng, tensor):
    for _ in range(rng.randint(0, 4)):
        if tensor.dim():
            tensor = rng.choice(_VIEWS)(rng, tensor, rng.randrange(tensor.dim()))
    return tensor


def _slice(rng, tensor, dim):
    start = rng.randrange(tensor.shape[dim])
    part = slice(start, rng.randint(start + 1, tensor.shape[dim]), rng.choice([1, 1, 2, 3]))
    return tensor[(slice(None),) * dim + (part,)]


def _regroup(rng, tensor, dim):
    if not tensor.is_contiguous():
        return tensor
    divisors = [n for n in range(1, tensor.numel() + 1) if tensor.numel() % n == 0]
    return tensor.view(-1) if rng.random() < 0.5 else tensor.view(rng.choice(divisors), -1)


_VIEWS = [
    _slice,
    _slice,
    _regroup,
    lambda rng, t, dim: t.transpose(0, dim),
    lambda rng, t, dim: t.select(dim, rng.randrange(t.shape[dim])),
    lambda rng, t, dim: t.diagonal() if t.dim() > 1 else t,
]


def _resembling(rng, out, source):
    """A new tensor from `source` that broadcasts to `out`."""
    shape = [size if rng.random() < 0.8 else 1 for size in out.shape]
    count = torch.Size(shape).numel()
    flat = random_view(rng, source).reshape(-1)
    return flat.repeat(-(-count // len(flat)))[:count].view(shape)


def _index(rng, out):
    return torch.tensor(rng.sample(range(len(out)), rng.randint(1, len(out))))


_LOCAL_WRITES = [
    lambda rng, out, other, key: init.normal_(out, 1, 2, key=key),
    lambda rng, out, other, key: init.uniform_(out, key=key),
    lambda rng, out, other, key: init.trunc_normal_(out, key=key),
    lambda rng, out, other, key: out.fill_(rng.random()),
    lambda rng, out, other, key: out.copy_(other),
    lambda rng, out, other, key: out.copy_(other.bfloat16()),
    lambda rng, out, other, key: out.mul_(other).add_(0.25),
    lambda rng, out, other, key: out.clamp_(-0.5, 0.75),
    lambda rng, out, other, key: torch.sub(out * 2, other, out=out),
    lambda rng, out, other, key: out.dim() and out.index_fill_(0, _index(rng, out), 3),
]
_WRITES = [
    *_LOCAL_WRITES,
    lambda rng, out, other, key: out.masked_fill_(other > 0.1, -1),
    lambda rng, out, other, key: out.copy_(torch.where(out < other, out, other.double())),
    lambda rng, out, other, key: out.dim() and out.copy_(torch.cat([out[1:], out[:1] * 2])),
    lambda rng, out, other, key: out.dim() and out.copy_(out.flip(0)),
    lambda rng, out, other, key: out.dim() and out.copy_(out.sort(0).values),
    lambda rng, out, other, key: out.dim() > 1 and out.copy_(out.tril()),
    lambda rng, out, other, key: out.sub_(other.max()),
]
