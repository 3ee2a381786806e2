"""`init_rows_` against a fill of the whole table. test_index_put.py has it on real ranks."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardinit
from shardinit import Key, Window, create_init_fn, forbid_syncs, init, init_rows_
from tests.init.cases import CALLS, KEY, blank, unsharded
from tests.support.bits import same_bits
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_alone

ROWS = torch.tensor([3, -1, 0, 3, 7])


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=8)
@given(
    rows=st.lists(st.integers(-13, 12), max_size=6),
    corner=st.tuples(st.integers(0, 8), st.integers(0, 6)),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_the_rows_get_what_a_full_fill_gives_and_the_others_stay(name, rows, corner, dtype):
    shape, arguments = CALLS[name]
    table, rows = blank(name, dtype), torch.tensor(rows, dtype=torch.int64)
    box = tuple(slice(start, start + 4) for start in corner)
    redrawn, expected = table.clone(), table.clone()
    redrawn[rows] = unsharded(name, dtype)[rows]
    expected[box] = redrawn[box]
    window = Window(shape, (*corner, *[0] * (len(shape) - 2)))
    init_fn = functools.partial(getattr(init, name), **arguments)
    init_rows_(table[box], rows, init_fn, key=KEY, window=window)
    assert same_bits(table, expected)


def _by_hand(table):
    table.uniform_(-0.9, 0.9).erfinv_().mul_(0.02)


def _with_padding_row(table):
    torch.nn.init.normal_(table)
    table[0].zero_()


def _in_two_parts(table):
    table[:5].normal_(std=0.1)
    table[5:, :2].uniform_()
    table[5:, 2:] = 1


CALLABLES = {
    "string": create_init_fn("nn.init.trunc_normal_,mean=0.0,std=0.0125"),
    "torch": functools.partial(torch.nn.init.uniform_, a=-0.1, b=0.1),
    "lambda": lambda table: table.data.normal_(0, len(table) ** -0.5),
    "chain": _by_hand,
    "padding": _with_padding_row,
    "parts": _in_two_parts,
    "eye": init.eye_,
    "sparse": create_init_fn("sparse_,0.5"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CALLABLES)
def test_any_callable_gives_what_materialize_gives_with_no_sync(name, dtype):
    model = torch.nn.Embedding(10, 4, device="meta", dtype=dtype)
    shardinit.materialize(model, seed=KEY.seed, rules={KEY.name: CALLABLES[name]})
    table, state = torch.zeros(10, 4, dtype=dtype), torch.get_rng_state()
    with forbid_syncs():
        assert init_rows_(table, ROWS, CALLABLES[name], key=KEY) is table
    assert same_bits(table[ROWS], model.weight[ROWS])
    assert torch.equal(torch.get_rng_state(), state)


def _rows_of_a_huge_table(name):
    window = Window((2**36, 64), (2**35, 0))
    init_rows_(torch.zeros(10, 64), ROWS, CALLABLES[name], key=KEY)  # loads code
    shard = torch.zeros(1000, 64)
    with peak_growth() as growth:
        init_rows_(shard, ROWS + 2**35, CALLABLES[name], key=KEY, window=window)
    return growth.bytes, shard, window


@pytest.mark.parametrize("name", CALLABLES)
def test_the_cost_follows_the_rows_and_not_the_table(name):
    scratch, shard, window = run_alone(_rows_of_a_huge_table, name)
    assert scratch < 16 * MiB
    assert shard.any(1).nonzero().flatten().tolist() == ([] if name == "eye" else [0, 3, 7])
    if name in ("string", "sparse"):
        assert torch.equal(shard[7], CALLABLES[name](shard.clone(), key=KEY, window=window)[7])


def test_a_step_on_the_whole_table_is_bounded():
    table = torch.zeros(10, 4)
    with pytest.raises(shardinit.RecordingError, match="max_scratch_bytes is 100"):
        init_rows_(table, ROWS, init.orthogonal_, key=KEY, max_scratch_bytes=100)
    assert not table.any()


def test_another_key_gives_other_rows():
    tables = [init_rows_(torch.zeros(10, 4), ROWS, init.normal_, key=Key(0, name)) for name in "ab"]
    assert tables[0][ROWS].ne(tables[1][ROWS]).all()


@pytest.mark.parametrize(
    ("rows", "init_fn", "key", "error", "words"),
    [
        (torch.tensor([0, 10]), init.normal_, KEY, RuntimeError, "out of range"),
        (ROWS, init.normal_, 0, TypeError, "key"),
        (ROWS, "normal_", KEY, TypeError, "create_init_fn"),
        (ROWS, torch.randn_like, KEY, shardinit.UninitializedError, "in place"),
        (ROWS, init.legacy_trunc_normal_, KEY, shardinit.RecordingError, "layout"),
    ],
)
def test_bad_input_writes_nothing(rows, init_fn, key, error, words):
    table = torch.zeros(10, 4)
    with pytest.raises(error, match=words):
        init_rows_(table, rows, init_fn, key=key)
    assert not table.any()
