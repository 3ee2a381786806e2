"""The initialisers on DTensors and ShardedTensors, on four gloo ranks, against one process."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    ShardMetadata,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import shardinit
from shardinit import init
from tests.init.cases import CALLS, KEY, blank, fill_, unsharded
from tests.support.ranks import run_ranks

LAYOUTS = ("rows", "columns", "hsdp", "grid", "tp+fsdp", "chunks", "enumerable")


def _shard(layout, tensor, line, grid):
    if layout == "chunks":
        spec = ChunkShardingSpec(1, [f"rank:{rank}/cpu" for rank in range(4)])
        return sharded_tensor.full(spec, tensor.shape, torch.nan)
    if layout == "enumerable":  # rank 1 has two shards, and ranks 0 and 3 have none
        rows, columns, *rest = tensor.shape
        boxes = [((0, 0), (4, columns), 1), ((4, 0), (rows - 4, 3), 2)]
        boxes.append(((4, 3), (rows - 4, columns - 3), 1))
        shards = [
            ShardMetadata([*offsets, *[0] * len(rest)], [*sizes, *rest], f"rank:{rank}/cpu")
            for offsets, sizes, rank in boxes
        ]
        return sharded_tensor.full(EnumerableShardingSpec(shards), tensor.shape, torch.nan)
    if layout == "tp+fsdp":
        module = torch.nn.Module()
        module.weight = torch.nn.Parameter(distribute_tensor(tensor, grid["tp"], [Shard(0)]))
        return fully_shard(module, mesh=grid["dp"]).weight
    mesh, placements = {
        "rows": (line, [Shard(0)]),
        "columns": (line, [Shard(1)]),
        "hsdp": (grid, [Replicate(), Shard(0)]),
        "grid": (grid, [Shard(0), Shard(1)]),
    }[layout]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def _local(tensor):
    if isinstance(tensor, DTensor):
        return [tensor.to_local().detach()]
    return [shard.tensor for shard in tensor.local_shards()]


def _holds(tensor, expected, layout, meshes):
    """Whether this rank's part of `tensor` is what torch's own sharding of `expected` gives."""
    if isinstance(tensor, DTensor):
        return torch.equal(*_local(tensor), *_local(_shard(layout, expected, *meshes)))
    for shard in tensor.local_shards():
        spans = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        if not torch.equal(shard.tensor, expected[tuple(slice(a, a + n) for a, n in spans)]):
            return False
    return True


def _error_of(call):
    try:
        call()
    except (TypeError, ValueError) as error:
        return str(error)
    return ""


def _on_each_rank():
    warnings.simplefilter("ignore", FutureWarning)
    line = init_device_mesh("cpu", (4,))
    meshes = line, init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    results = {}
    for layout in LAYOUTS:
        for name, (_, arguments) in CALLS.items():
            tensor = _shard(layout, blank(name), *meshes)
            with torch._C.DisableTorchFunctionSubclass():
                version = tensor._version
            with CommDebugMode() as collectives:
                fill_(name, tensor, key=KEY)
            with torch._C.DisableTorchFunctionSubclass():
                moved = tensor._version > version
            keyed = _holds(tensor, unsharded(name), layout, meshes)

            torch.manual_seed(0)
            expected, next_number = fill_(name, blank(name)), torch.rand(1)
            tensor = _shard(layout, blank(name), *meshes)
            generator = torch.manual_seed(dist.get_rank())
            with shardinit.patched_init():
                getattr(torch.nn.init, name)(tensor, **arguments)
            own_next = torch.rand(1, generator=generator)
            torch.manual_seed(dist.get_rank())
            fill_(name, blank(name))
            results[layout, name] = {
                "keyed": keyed,
                "no collective": collectives.get_total_counts() == 0,
                "version moved": moved,
                "advanced equally": torch.equal(own_next, torch.rand(1))
                and (dist.get_rank() > 0 or torch.equal(own_next, next_number)),
                "keyless": _holds(tensor, expected, layout, meshes),
            }

    for rows in (2, 5):
        tensor = distribute_tensor(torch.zeros(rows, 3), line, [Shard(0)])
        results["few rows", rows] = init.kaiming_uniform_(tensor, key=KEY).full_tensor()
    scalar = distribute_tensor(torch.zeros(()), line, [Replicate()])
    results["scalar"] = init.normal_(scalar, key=KEY).full_tensor()
    integers = distribute_tensor(torch.zeros(2, 3, dtype=torch.int64), line, [Shard(0)])
    partial = DTensor.from_local(torch.zeros(3), line, [Partial()])
    results["errors"] = [
        _error_of(lambda: init.normal_(integers)),
        _error_of(lambda: init.normal_(partial)),
        _error_of(lambda: init.normal_(scalar, window=shardinit.Window((), ()))),
        _error_of(lambda: init.legacy_trunc_normal_(scalar)),
    ]
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(4, _on_each_rank)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_holds_the_unsharded_values(ranks, layout, name):
    for results in ranks:
        assert [promise for promise, kept in results[layout, name].items() if not kept] == []


def test_ranks_with_few_rows_or_none_get_the_unsharded_values(ranks):
    for results in ranks:
        for rows in (2, 5):
            expected = init.kaiming_uniform_(torch.empty(rows, 3), key=KEY)
            assert torch.equal(results["few rows", rows], expected)
        assert torch.equal(results["scalar"], init.normal_(torch.empty(()), key=KEY))


def test_bad_input_raises_on_every_rank_even_those_with_no_shard(ranks):
    for results in ranks:
        causes = ["dtype", "Partial", "window", "distributed tensor"]
        assert all(cause in error for cause, error in zip(causes, results["errors"], strict=True))
