"""Compare a deferred model with what its constructor gives when torch runs it."""

import random

import numpy as np
import torch

import shardinit
from shardinit.materializing import plan_sources
from shardinit.recipe import lazy_replay
from tests.support.bits import same_bits, tensors_of
from tests.support.samples import ROUNDS, Samples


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


def assert_like_eager(build, reference=None, patience=24, **options):
    """The same tensors, ties and constants, the same distributions, and windows that fit.

    Torch runs `reference`, which is `build` unless a test plants a fault. A model is built 3 times,
    up to `patience` times if it has a small random tensor, and more while a tensor is in doubt.
    """
    reference = reference or build
    eager = [everything_in(seeded(reference, seed)) for seed in range(ROUNDS[0])]
    model = seeded(lambda: shardinit.defer(build))
    sources = [plan_sources(model, seed=seed, **options).sources for seed in range(ROUNDS[0])]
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
    undecided = []
    for (target, source), *others in zip(*sources, strict=True):
        if target.name in ours and target.tensor.numel():
            _assert_windows_fit(target, source)
            mine = [target.tensor, *(_window(target, other) for _, other in others)]
            theirs = [tensors[target.name] for tensors in eager]
            samples = Samples(target.name, list(zip(mine, theirs, strict=True)))
            if not samples.are_alike(patience):
                undecided.append(samples)
    if undecided:
        _build_until_decided(undecided, build, reference, patience, options)
    return model


def _build_until_decided(undecided, build, reference, patience, options):
    model = seeded(lambda: shardinit.defer(build))
    for seed in range(ROUNDS[0], ROUNDS[-1]):
        theirs = everything_in(seeded(reference, seed))
        ours = {pair[0].name: pair for pair in plan_sources(model, seed=seed, **options).sources}
        for samples in undecided:
            samples.add(_window(*ours[samples.name]), theirs[samples.name])
        if seed + 1 in ROUNDS:
            undecided = [samples for samples in undecided if not samples.are_alike(patience)]
            if not undecided:
                return


def _ties(tensors):
    first = {}
    return [first.setdefault(id(tensor), name) for name, tensor in tensors.items()]


def _window(target, source, box=None):
    shape = tuple(target.tensor.shape)
    box = box or [slice(0, size) for size in shape]
    out = torch.empty([part.stop - part.start for part in box], dtype=target.tensor.dtype)
    lazy = lazy_replay(target.name, source.recipe, source.seed, source.max_scratch_bytes)
    lazy.read_(out, tuple(part.start for part in box))
    return out


def _assert_windows_fit(target, source):
    shape = target.tensor.shape
    for dim in {0, len(shape) - 1} if shape else ():
        for start in range(0, shape[dim], step := -(-shape[dim] // 3)):
            box = [slice(0, size) for size in shape]
            box[dim] = slice(start, min(start + step, shape[dim]))
            assert same_bits(_window(target, source, box), target.tensor[tuple(box)]), target.name
