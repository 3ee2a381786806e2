"""Compare a deferred model with what its constructor gives when torch runs it."""

import random

import numpy as np
import torch
from scipy import stats

import shardinit
from shardinit.cli.plan import plan
from shardinit.layout import Piece
from tests.support.bits import same_bits, tensors_of

BUILDS = 3


def everything_in(model):
    """Parameters, buffers, and tensors kept directly as attributes."""
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return tensors_of(model) | attributes


def seeded(build, torch_seed=0):
    """Build with Python's and NumPy's generators fixed, as their values count as constants."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(torch_seed)
    return build()


def materialized(build, seed=0, **options):
    model = seeded(lambda: shardinit.defer(build))
    shardinit.materialize(model, seed=seed, **options)
    return model


def assert_like_eager(build, **options):
    """The same tensors, ties and constants, the same distributions, and windows that fit."""
    eager = [everything_in(seeded(build, seed)) for seed in range(BUILDS)]
    model = seeded(lambda: shardinit.defer(build))
    sources = [plan(model, seed=seed, **options).sources for seed in range(BUILDS)]
    shardinit.materialize(model, seed=0, **options)
    ours = everything_in(model)

    assert list(ours) == list(eager[0])
    assert _ties(ours) == _ties(eager[0])
    for name, theirs in eager[0].items():
        mine = ours[name]
        assert (mine.shape, mine.dtype, type(mine)) == (theirs.shape, theirs.dtype, type(theirs)), (
            name
        )
        assert not mine.is_meta, name
        assert not theirs.is_leaf or mine.requires_grad == theirs.requires_grad, name
    for (target, source), *others in zip(*sources, strict=True):
        if target.name in ours and target.tensor.numel():
            _assert_windows_fit(target, source)
            mine = [target.tensor, *(_window(target, other) for _, other in others)]
            _assert_alike(target.name, mine, [tensors[target.name] for tensors in eager])
    return model


def _ties(tensors):
    first = {}
    return [first.setdefault(id(tensor), name) for name, tensor in tensors.items()]


def _window(target, source, box=None):
    shape = tuple(target.tensor.shape)
    box = box or [slice(0, size) for size in shape]
    out = torch.empty([part.stop - part.start for part in box], dtype=target.tensor.dtype)
    source.fill_([Piece(out, shardinit.Window(shape, tuple(part.start for part in box)))])
    return out


def _assert_windows_fit(target, source):
    shape = target.tensor.shape
    for dim in {0, len(shape) - 1} if shape else ():
        for start in range(0, shape[dim], step := -(-shape[dim] // 3)):
            box = [slice(0, size) for size in shape]
            box[dim] = slice(start, min(start + step, shape[dim]))
            assert same_bits(_window(target, source, box), target.tensor[tuple(box)]), target.name


def _assert_alike(name, ours, theirs):
    if all(same_bits(theirs[0], other) for other in theirs[1:]):
        assert all(same_bits(mine, theirs[0]) for mine in ours), f"{name} is not the eager constant"
        return
    ours, theirs = _stacked(ours), _stacked(theirs)
    fixed, ours_fixed = (theirs == theirs[0]).all(0), (ours == ours[0]).all(0)
    pool = theirs[:, ~fixed]
    if len(np.unique(pool[:, :4096])) > 0.9 * pool[:, :4096].size:  # so none is equal by chance
        assert (fixed == ours_fixed).all(), f"{name} is random in other places"
        assert (ours[0, fixed] == theirs[0, fixed]).all(), f"{name} has other constants"
        ours, theirs = ours[:, ~fixed], pool
    stride = max(1, ours.size // 30_000) | 1
    ours, theirs = ours.ravel()[::stride], theirs.ravel()[::stride]
    distinct = len(np.unique(theirs))  # a repeated draw is no more evidence than one
    count = distinct if 50 < distinct < len(theirs) or distinct <= BUILDS + 1 else len(theirs)
    distance = stats.ks_2samp(ours, theirs, method="asymp").statistic
    assert distance < 3.2 * (2 / count) ** 0.5, f"{name} has another distribution"  # p < 1e-8


def _stacked(tensors):
    real = [torch.view_as_real(t) if t.is_complex() else t for t in tensors]
    return np.stack([t.detach().double().reshape(-1).numpy() for t in real])
