"""`index_put_` against a loop over the whole table."""

import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import shardinit
from shardinit import Key, Window, forbid_syncs, index_put_, init_rows_
from tests.support.bits import same_bits
from tests.support.ranks import run_ranks

BOTH = pytest.mark.parametrize("accumulate", [False, True])


def by_loop(table, rows, values, accumulate):
    table = table.clone()
    for row, value in zip(rows.tolist(), values, strict=True):
        table[row] = table[row] + value if accumulate else value
    return table


@BOTH
@given(
    rows=st.lists(st.integers(-9, 8), max_size=12),
    spans=st.tuples(*[st.tuples(st.integers(0, n), st.integers(0, n)).map(sorted) for n in (9, 4)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool]),
)
def test_a_window_gets_its_part_of_the_write(accumulate, rows, spans, dtype):
    generator = torch.Generator().manual_seed(len(rows))
    table, values = (
        torch.randn(n, 4, generator=generator).mul(3).round().to(dtype) for n in (9, len(rows))
    )
    rows, box = torch.tensor(rows, dtype=torch.int64), tuple(slice(*span) for span in spans)
    expected = table.clone()
    expected[box] = by_loop(table, rows, values, accumulate)[box]
    window = Window((9, 4), [start for start, _ in spans])
    with forbid_syncs():
        index_put_(table[box], rows, values, accumulate=accumulate, window=window)
    assert same_bits(table, expected)


@BOTH
@pytest.mark.parametrize("held", [[], [5], [4, 7]])
def test_rows_held_elsewhere_disturb_nothing(accumulate, held):
    shard = torch.tensor([[-0.0, 0.0], [torch.inf, 1.0], [-0.0, 2.0], [3.0, 4.0]])
    rows = torch.tensor([0, 0, 3, *held, 8, -1, 11, 3])
    values = torch.full((len(rows), 2), torch.nan)
    values[3 : 3 + len(held)] = 9.0
    expected = by_loop(shard, torch.tensor(held) - 4, [9.0] * len(held), accumulate)
    index_put_(shard, rows, values, accumulate=accumulate, window=Window((12, 2), (4, 0)))
    assert same_bits(shard, expected)


@BOTH
def test_many_repeats_give_the_same_bits_on_any_number_of_threads(accumulate):
    rows, values = torch.randint(5, (3000,)), torch.randn(3000, 32)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        table = index_put_(torch.ones(5, 32), rows, values, accumulate=accumulate)
    finally:
        torch.set_num_threads(before)
    assert same_bits(table, by_loop(torch.ones(5, 32), rows, values, accumulate))


@pytest.mark.parametrize(
    ("shape", "rows", "values"),
    [
        ((6, 3), torch.tensor([[0, 1], [-1, 3]]), torch.arange(12.0).view(2, 2, 3)),
        ((6, 3), torch.tensor(2), torch.arange(3.0)),
        ((6, 3), torch.tensor([2, 4], dtype=torch.int32), torch.tensor(7.0)),
        ((6, 2, 3), torch.tensor([2, 4]), torch.tensor([[1.0], [2.0]])),
        ((6,), torch.tensor([2, 4]), torch.tensor([1.0, 2.0])),
    ],
)
def test_shapes_broadcast_as_in_torch(shape, rows, values):
    expected = torch.zeros(shape).index_put_((rows,), values)
    assert torch.equal(index_put_(torch.zeros(shape), rows, values), expected)


def test_values_may_be_rows_of_the_table():
    table = torch.arange(4.0)
    assert index_put_(table, torch.tensor([1, 0]), table[:2]).tolist() == [1, 0, 2, 3]


def test_a_parameter_is_written_outside_autograd():
    table = torch.nn.Parameter(torch.zeros(4, 2))
    assert index_put_(table, torch.tensor([1]), torch.ones(1, 2, requires_grad=True)) is table
    assert (table.sum().item(), table.is_leaf, table._version > 0) == (2, True, True)


@BOTH
@pytest.mark.parametrize("bad", [8, -9, 2**62])
def test_a_row_out_of_range_raises_and_nothing_is_written(accumulate, bad):
    shard, window = torch.zeros(4, 2), Window((8, 2), (0, 0))
    with pytest.raises(RuntimeError, match="out of range"):
        index_put_(
            shard, torch.tensor([0, bad]), torch.ones(2), accumulate=accumulate, window=window
        )
    assert not shard.any()


@pytest.mark.parametrize(
    ("rows", "values", "error", "words"),
    [
        (torch.tensor([True] * 4), torch.ones(2), TypeError, "rows must"),
        (torch.tensor([1.0]), torch.ones(2), TypeError, "rows must"),
        ([1], torch.ones(2), TypeError, "rows must"),
        (torch.tensor([1]), torch.ones(2).double(), TypeError, "values has dtype"),
        (torch.tensor([1]), torch.ones(3), ValueError, "values has shape"),
        (torch.tensor([1]), torch.ones(2, 2), ValueError, "values has shape"),
    ],
)
def test_bad_arguments_are_named(rows, values, error, words):
    with pytest.raises(error, match=words):
        index_put_(torch.zeros(4, 2), rows, values)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)]
)
@BOTH
def test_it_compiles_as_one_graph(accumulate, backend):
    torch.compiler.reset()
    window = Window((12, 2), (4, 0))

    @torch.compile(fullgraph=True, backend=backend)
    def write(shard, rows, values):
        index_put_(shard, rows, values, accumulate=accumulate, window=window)

    for rows in (torch.tensor([5, -5, 0, 5]), torch.tensor([1, 6, 11]), torch.tensor([0, 1])):
        table, values = torch.randn(12, 2), torch.randn(len(rows), 2)
        shard = table[4:8].clone()
        write(shard, rows, values)
        torch.testing.assert_close(shard, by_loop(table, rows, values, accumulate)[4:8])
    before = shard.clone()
    with pytest.raises(RuntimeError, match="out of range"):
        write(shard, torch.tensor([5, 12]), values)
    assert torch.equal(shard, before)


TABLE = torch.arange(20.0).view(5, 4)
ROWS = torch.tensor([0, -1, 2, 0])
VALUES = -torch.arange(16.0).view(4, 4)
KEY = Key(0, "table")
LAYOUTS = ("rows", "columns", "hsdp", "grid", "chunks")
WRITES = {
    "put": lambda table: index_put_(table, ROWS, VALUES),
    "add": lambda table: index_put_(table, ROWS, VALUES, accumulate=True),
    "draw": lambda table: init_rows_(table, ROWS, torch.nn.init.xavier_normal_, key=KEY),
}


def _on_each_rank():
    warnings.simplefilter("ignore", FutureWarning)
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    placed = {
        "rows": (line, [Shard(0)]),
        "columns": (line, [Shard(1)]),
        "hsdp": (grid, [Replicate(), Shard(0)]),
        "grid": (grid, [Shard(0), Shard(1)]),
    }

    def shard(layout):
        if layout in placed:
            return distribute_tensor(TABLE.clone(), *placed[layout])
        spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in (1, 2, 1)])
        table = sharded_tensor.empty(spec, TABLE.shape)
        for part in table.local_shards():
            part.tensor.copy_(TABLE[part.metadata.shard_offsets[0] :][: len(part.tensor)])
        return table

    def gather(table):
        if hasattr(table, "full_tensor"):
            return table.full_tensor()
        whole = torch.zeros_like(TABLE)
        for part in table.local_shards():
            whole[part.metadata.shard_offsets[0] :][: len(part.tensor)] = part.tensor
        dist.all_reduce(whole)
        return whole

    results = {}
    for layout in LAYOUTS:
        for name, write in WRITES.items():
            table = shard(layout)
            with forbid_syncs(), CommDebugMode() as collectives:
                write(table)
            results[layout, name] = gather(table), collectives.get_total_counts()

    table = shard("rows")
    version = table._version
    results["version moved"] = WRITES["put"](table)._version > version
    with pytest.raises(RuntimeError, match="out of range"):  # also on rank 3, which has no row
        index_put_(table, torch.tensor([5]), VALUES[:1])
    table = shard("rows")
    torch.compile(WRITES["put"], fullgraph=True, backend="aot_eager")(table)
    results["compiled"] = gather(table)
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(4, _on_each_rank)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sharded_tables_get_the_write_with_no_collective(ranks, layout, write):
    drawn = shardinit.init.xavier_normal_(torch.empty(5, 4), key=KEY)[ROWS]
    expected = by_loop(TABLE, ROWS, drawn if write == "draw" else VALUES, write == "add")
    for results in ranks:
        table, collectives = results[layout, write]
        assert torch.equal(table, expected)
        assert collectives == 0


def test_a_dtensor_notes_the_write_and_compiles(ranks):
    for results in ranks:
        assert results["version moved"]
        assert torch.equal(results["compiled"], by_loop(TABLE, ROWS, VALUES, False))
