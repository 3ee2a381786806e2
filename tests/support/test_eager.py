"""The comparison with eager construction rejects planted faults, and accepts a correct model."""

import pytest
import torch
from torch import nn

from tests.support.eager import assert_like_eager
from tests.zoo.models import PATIENCE


def holding(make):
    def build():
        module = nn.Module()
        module.register_buffer("values", make())
        return module

    return build


def coins(size, p=0.3):
    return torch.empty(size).bernoulli_(p)


def with_row(tensor, row, value=0.0):
    tensor[row] = value
    return tensor


def halves(first, second):
    return torch.cat([first * torch.randn(500), second * torch.randn(500)])


# What torch runs, and what is recorded in its place.
FAULTS = {
    "a constant for coins": (lambda: coins(100_000), lambda: torch.full((100_000,), 1000.0)),
    "a constant for 4 coins": (lambda: coins(4), lambda: torch.zeros(4)),
    "another value of heads": (lambda: coins(1000), lambda: coins(1000) * 1.001),
    "other odds": (lambda: coins(10_000), lambda: coins(10_000, 0.35)),
    "other rare odds": (lambda: coins(100_000, 0.001), lambda: coins(100_000, 0.002)),
    "one integer too few": (lambda: torch.randint(4, (200,)), lambda: torch.randint(3, (200,))),
    "6 values far away": (lambda: torch.randn(6), lambda: torch.randn(6) + 1000),
    "6 values nearby": (lambda: torch.randn(6), lambda: torch.randn(6) + 1.5),
    "a scalar far away": (lambda: torch.randn(()), lambda: torch.randn(()) + 1000),
    "a repeated scalar far away": (
        lambda: torch.randn(1).repeat(900),
        lambda: torch.randn(1).repeat(900) + 1000,
    ),
    "twice the spread of 64": (lambda: torch.randn(64), lambda: torch.randn(64) * 2),
    "half the spread of 64": (lambda: torch.rand(64) - 0.5, lambda: (torch.rand(64) - 0.5) / 2),
    "10 times the spread of 6": (lambda: torch.randn(6), lambda: torch.randn(6) * 10),
    "5% more spread": (lambda: torch.randn(8000), lambda: torch.randn(8000) * 1.05),
    "uniform for normal": (lambda: torch.randn(1000), lambda: (torch.rand(1000) - 0.5) * 12**0.5),
    "no truncation": (lambda: nn.init.trunc_normal_(torch.empty(8000)), lambda: torch.randn(8000)),
    "swapped halves": (lambda: halves(1, 2), lambda: halves(2, 1)),
    "a repeated draw": (lambda: torch.randn(900), lambda: torch.randn(1).repeat(900)),
    "no padding row": (lambda: with_row(torch.randn(900, 2), 7), lambda: torch.randn(900, 2)),
    "a padding row too many": (lambda: torch.randn(900), lambda: with_row(torch.randn(900), 7)),
    "another padding among coins": (
        lambda: with_row(coins(900), 7),
        lambda: with_row(coins(900), 7, 1.0),
    ),
    "another constant": (lambda: torch.ones(9), lambda: with_row(torch.ones(9), 7, 1 + 2**-23)),
    "another zero": (lambda: torch.zeros(9), lambda: -torch.zeros(9)),
    "coins for a constant": (lambda: torch.zeros(9), lambda: coins(9)),
    "a NaN": (lambda: torch.randn(900), lambda: with_row(torch.randn(900), 7, torch.nan)),
}
# Elements that depend on each other, or that are often equal by chance.
AWKWARD = {
    "one coin": lambda: coins(1),
    "scaled by one draw": lambda: torch.randn(900) * torch.rand(1),
    "shifted by one draw": lambda: torch.randn(900) + 9 * torch.randn(1),
    "a random walk": lambda: torch.randn(900).cumsum(0),
    "bfloat16": lambda: torch.rand(100_000, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_rejected(name):
    right, wrong = map(holding, FAULTS[name])
    with pytest.raises(AssertionError, match=r"^values (has|is not) "):
        assert_like_eager(wrong, reference=right, patience=PATIENCE)


@pytest.mark.parametrize("name", [*FAULTS, *AWKWARD])
def test_a_correct_tensor_is_accepted(name):
    assert_like_eager(holding(AWKWARD.get(name) or FAULTS[name][0]))


def test_only_a_small_random_tensor_costs_more_builds():
    def builds(make):
        calls = []
        assert_like_eager(holding(make), reference=lambda: calls.append(1) or holding(make)())
        return len(calls)

    assert builds(lambda: torch.ones(1)) == builds(lambda: torch.randn(64)) == 3
    assert builds(lambda: torch.randn(1)) == 24
