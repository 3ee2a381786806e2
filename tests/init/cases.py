"""One call of each initialiser, with a shape that no small world size divides."""

import torch

from shardinit import Key, init

KEY = Key(7, "weight")

CALLS = {
    "uniform_": ((13, 10), {"a": -1.0, "b": 3.0}),
    "normal_": ((13, 10), {"mean": 1.0, "std": 0.5}),
    "trunc_normal_": ((13, 10), {"std": 0.5, "a": -0.5, "b": 1.0}),
    "xavier_uniform_": ((13, 10, 3), {"gain": 2.0}),
    "xavier_normal_": ((13, 10), {}),
    "kaiming_uniform_": ((13, 10), {"a": 5**0.5}),
    "kaiming_normal_": ((13, 10, 3), {"mode": "fan_out", "nonlinearity": "relu"}),
    "orthogonal_": ((13, 10, 2), {"gain": 0.5}),
    "sparse_": ((13, 10), {"sparsity": 0.3}),
    "constant_": ((13, 10), {"val": 0.25}),
    "ones_": ((13, 10), {}),
    "zeros_": ((13, 10), {}),
    "eye_": ((13, 10), {}),
    "dirac_": ((15, 10, 3), {"groups": 3}),
}
CONSTANT = ("constant_", "ones_", "zeros_", "eye_", "dirac_")
RANDOM = tuple(name for name in CALLS if name not in CONSTANT)


def blank(name, dtype=torch.float32):
    return torch.full(CALLS[name][0], torch.nan, dtype=dtype)


def fill_(name, tensor, **options):
    return getattr(init, name)(tensor, **CALLS[name][1], **options)


def unsharded(name, dtype=torch.float32):
    return fill_(name, blank(name, dtype), key=KEY)
