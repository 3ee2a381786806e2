"""Decide whether two sides, ours and eager torch, draw a tensor from one distribution.

A *build* is one value of the tensor from each side, with a new seed. If the distributions agree,
swapping the sides of a build changes nothing, so any difference `d` between the sides is symmetric
about zero. For independent `d`, the *score* `|sum(d)| / sqrt(sum(d**2))` then exceeds `t` with a
probability under `2 * exp(-t**2 / 2)` (Hoeffding), whatever the distribution.

Builds are independent. Elements need not be, as in a repeated draw. So a score over elements only
raises a doubt, which asks for more builds, and a score over builds rejects.
"""

import numpy as np
import torch
from scipy import stats

ROUNDS = (3, 8, 24, 72, 216)  # builds so far, at each look

_SAMPLED = 8192  # elements of a build
_ENOUGH = 128  # values of a side, to notice twice the spread
_DOUBT = 3.5
_REJECT = 7.0  # 5e-11 for each of 9 differences, at the 2 looks where a score can be so high
_MANY = 24  # builds. By chance an element is misplaced in all with a probability of 2 * 4**-24.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Samples:
    """The builds of one tensor. Its memory is that of a few builds, however many are added."""

    def __init__(self, name, builds):
        self.name = name
        bits = [[_bits(tensor) for tensor in build] for build in builds]
        self.first = bits[0]
        self.constant = np.ones((2, self.first[0].size), bool)  # by side and element
        self.unmatched = self.constant.copy()  # the other side never had this side's first value
        varies = np.zeros(self.first[0].size, bool)
        for ours, theirs in bits:
            varies |= (ours != self.first[0]) | (theirs != self.first[0])
        self.varying = int(varies.sum())
        # A small random part of a large tensor, and elements that may vary in later builds.
        parts = (np.flatnonzero(varies), range(varies.size)) if self.varying else ([], [])
        indices = np.union1d(*(part[:: len(part) // _SAMPLED | 1] for part in parts))
        self.indices = torch.from_numpy(indices).long()
        self.values = []
        for build in builds:
            self.add(*build)

    def add(self, ours, theirs):
        bits = _bits(ours), _bits(theirs)
        for side in (0, 1):
            self.constant[side] &= bits[side] == self.first[side]
            self.unmatched[side] &= bits[1 - side] != self.first[side]
        self.values.append([_flat(t)[self.indices].double().numpy() for t in (ours, theirs)])

    def are_alike(self, patience):
        """Raise `AssertionError` if the sides differ. Return False if it takes more builds to tell.

        A small tensor that raises no doubt asks for builds until there are `patience` of them.
        """
        builds = len(self.values)
        if not self.varying:  # one constant on both sides
            return True
        misplaced = (self.constant & self.unmatched).any()
        if self.constant.all(1).any():
            fault = "the eager constant" if self.constant[1].all() else "random"
            is_sure = builds == ROUNDS[-1] or (misplaced and builds >= _MANY)
            assert not is_sure, f"{self.name} is not {fault}"
            return False
        if misplaced:
            assert builds < _MANY, f"{self.name} has other constants, or has them in other places"
            return False
        values = np.array(self.values)
        differences = _differences(values)
        sums = differences.sum(2)  # ranked, so that a few builds cannot outweigh the rest
        over_builds = _score(np.sign(sums) * stats.rankdata(np.abs(sums), axis=1))
        assert over_builds < _REJECT, f"{self.name} has another distribution"
        if builds >= _MANY:
            return over_builds < _DOUBT or builds == ROUNDS[-1]
        if (values.min((0, 2)) > values.max((0, 2))[::-1]).any():  # too few for a high score
            return False
        is_enough = builds * self.varying >= _ENOUGH or builds >= patience
        return is_enough and _score(differences.reshape(len(differences), -1)) < _DOUBT


def _differences(values):
    """From values by build, side and element, to differences by feature, build and element."""
    _, inverse, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    ranks = (2 * counts.cumsum() - counts) / values.size - 1  # from -1 to 1, over both sides
    rank = ranks[inverse].reshape(values.shape)
    # Legendre polynomials of the rank respond to location, spread, skew and tails.
    shape = np.moveaxis(np.polynomial.legendre.legvander(rank, 4), -1, 0)[1:]
    shape = shape[:, :, 0] - shape[:, :, 1]
    neighbours = rank * np.roll(rank, 1, -1)
    position = np.linspace(-1, 1, values.shape[-1])  # so that errors in two halves do not cancel
    return np.concatenate([shape, shape * position, [neighbours[:, 0] - neighbours[:, 1]]])


def _score(differences):
    """The highest score of a row."""
    norms = np.sqrt(np.square(differences).sum(1))
    return (np.abs(differences.sum(1)) / np.maximum(norms, 1e-9)).max()  # less is rounding


def _flat(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def _bits(tensor):
    return _flat(tensor).view(_INTEGERS[_flat(tensor).element_size()]).numpy()
