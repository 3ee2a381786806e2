"""Long loops in a constructor cost bounded scratch, and work in proportion to their length."""

import pickle
import sys

import pytest
import torch
from torch import nn

import shardinit
from tests.support.bits import same_bits
from tests.support.eager import materialized
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone


def holding(values):
    model = nn.Module()
    model.register_buffer("table", values)
    return model


def scaled_rows(count, start=torch.ones):
    table = start(count, 8)
    for row in range(count):
        table[row] *= 0.5
    return holding(table)


def recurrence(count, start=torch.ones):
    table = start(count, 8)
    for row in range(1, count):
        table[row] = table[row - 1] * 0.99
    return holding(table)


def scaled_columns(count, start=torch.ones):
    table = start(8, count)
    for column in range(count):
        table[:, column] *= column
    return holding(table)


def sparse(count, start=torch.ones):
    return holding(nn.init.sparse_(start(8, count), 0.5))


def calls_for(loop, count, start):
    calls = 0

    def note(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(note)
    try:
        shardinit.materialize(shardinit.defer(loop, count, start), seed=0)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("start", [torch.ones, torch.randn])
@pytest.mark.parametrize("loop", [scaled_rows, recurrence, scaled_columns, sparse])
def test_four_times_the_rows_take_four_times_the_calls(loop, start):
    calls_for(loop, 2, start)
    assert calls_for(loop, 160, start) < 4.5 * calls_for(loop, 40, start)


@pytest.mark.parametrize("loop", [scaled_rows, recurrence, scaled_columns])
def test_a_long_loop_pickles_and_gives_the_eager_values(loop):
    model = pickle.loads(pickle.dumps(shardinit.defer(loop, 500)))
    shardinit.materialize(model)
    assert same_bits(model.table, loop(500).table)


def series(start, new_first):
    x, total = start(65536), torch.zeros(65536)
    for k in range(1, 300):
        term = torch.sin(k * x) / k
        total = term + total if new_first else total.add_(term)
    return holding(total)


def _peaks():
    materialized(lambda: recurrence(3))
    peaks = []
    for arguments in ((torch.ones, False), (torch.ones, True), (torch.rand, False)):
        model = shardinit.defer(series, *arguments)
        with peak_growth() as growth:
            shardinit.materialize(model, seed=0)
        peaks.append(growth.bytes)
    return peaks


def test_a_long_chain_on_a_small_table_needs_little_scratch():
    assert max(run_alone(_peaks)) < 16 * MiB
