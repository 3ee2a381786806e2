"""Layouts against what torch really does to a tensor of indices."""

import math

import pytest
import torch
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import (
    ChunkShardingSpec,
    EnumerableShardingSpec,
    ShardMetadata,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

from shardinit.layout import is_distributed, layout_of
from shardinit.ranks import Ranks
from shardinit.stream import Window
from tests.support.ranks import fake_rank, run_ranks

ROWS = (1, 2, 5, 7, 12, 13, 25)


@pytest.fixture(autouse=True)
def _forget_meshes():
    """Torch's cache would hand one fake rank the mesh of another."""
    _clear_sharding_prop_cache()
    yield
    _clear_sharding_prop_cache()


def indices(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).view(shape)


def box(piece):
    corner = zip(piece.window.offsets, piece.tensor.shape, strict=True)
    return tuple(slice(offset, offset + size) for offset, size in corner)


def spread(shape, mesh, *placements):
    return distribute_tensor(indices(*shape), mesh, placements, src_data_rank=None)


def under_fsdp(tensor, mesh, dim=0):
    module = nn.Module()
    module.weight = nn.Parameter(tensor)
    fully_shard(module, mesh=mesh, shard_placement_fn=lambda _: Shard(dim))
    return module.weight


def parallel_linear(rows, style, tp, dp=None):
    linear = nn.Linear(5, rows, bias=False)
    linear.weight = nn.Parameter(indices(rows, 5))
    parallelize_module(linear, tp, style, src_data_rank=None)
    return (linear if dp is None else fully_shard(linear, mesh=dp)).weight


def sharded(spec, *shape):
    tensor = sharded_tensor.empty(spec, *shape)
    for shard in tensor.local_shards():
        corner = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        shard.tensor.copy_(indices(*shape)[tuple(slice(at, at + n) for at, n in corner)])
    return tensor


def six_rank_cases():
    line = init_device_mesh("cpu", (6,))
    grid = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    wide = init_device_mesh("cpu", (2, 3), mesh_dim_names=("dp", "tp"))
    some = DeviceMesh("cpu", [1, 3, 4])
    on = [f"rank:{rank}/cpu" for rank in range(6)]
    boxes = [([0, 0], [2, 3], 4), ([0, 3], [2, 2], 1), ([2, 0], [5, 1], 4), ([2, 1], [5, 4], 4)]
    listed = EnumerableShardingSpec([ShardMetadata(at, size, on[r]) for at, size, r in boxes])

    def each(build):
        return [build(rows) for rows in ROWS]

    def both(build):
        return [build(rows, mesh) for rows in ROWS for mesh in (grid, wide)]

    def stripes(factor, dim=0):
        return _StridedShard(dim, split_factor=factor)

    return {
        "fsdp": each(lambda n: under_fsdp(indices(n, 3), line)),
        "fsdp on dim 1": [under_fsdp(indices(5, 12, 2), line, dim=1)],
        "hsdp": both(lambda n, mesh: under_fsdp(indices(n, 3), mesh)),
        "replicated": [spread(shape, grid, Replicate(), Replicate()) for shape in [(), (3, 2)]],
        "no elements": [spread((0, 3), line, Shard(0)), spread((7, 0), line, Shard(0))],
        "columns": each(lambda n: spread((2, n), line, Shard(-1))),
        "blocks": both(lambda n, mesh: spread((n, 7), mesh, Shard(1), Shard(0))),
        "one dim twice": both(lambda n, mesh: spread((n, 2), mesh, Shard(0), Shard(0))),
        "tp": both(lambda n, mesh: parallel_linear(n, ColwiseParallel(), mesh["tp"])),
        "colwise tp under fsdp": both(
            lambda n, mesh: parallel_linear(n, ColwiseParallel(), mesh["tp"], mesh["dp"])
        ),
        "rowwise tp under fsdp": both(
            lambda n, mesh: parallel_linear(n, RowwiseParallel(), mesh["tp"], mesh["dp"])
        ),
        "lone stripes": [
            spread((n, 2), mesh["tp"], stripes(factor))
            for n in ROWS
            for mesh in (grid, wide)
            for factor in (2, 3, 5)
        ],
        "stripes on two dims": both(
            lambda n, mesh: spread((n, 12), mesh, stripes(2), stripes(3, dim=1))
        ),
        "stripes, then a shard": both(lambda n, mesh: spread((n, 2), mesh, stripes(5), Shard(0))),
        "transposed": each(lambda n: spread((n, 3), line, Shard(0)).t().contiguous().t()),
        "ranks outside the mesh": each(lambda n: spread((n, 3), some, Shard(0))),
        "chunk spec": [sharded(ChunkShardingSpec(d, on), n, 7) for n in ROWS for d in (0, 1)],
        "chunk spec, a rank twice": [sharded(ChunkShardingSpec(0, [on[2], on[0], on[2]]), 8, 2)],
        "enumerable spec": [sharded(listed, 7, 5)],
    }


def survey(tensor):
    """Whether each piece holds its own indices, and how often first replicas hold each index."""
    layout = layout_of(tensor)
    whole = indices(*layout.global_shape)
    count = torch.zeros(layout.global_shape, dtype=torch.int64)
    for piece in layout.pieces:
        count[box(piece)] += layout.is_first_replica
    return {
        "right": all(torch.equal(p.tensor, whole[box(p)]) for p in layout.pieces),
        "plain": all(
            type(p.tensor) is torch.Tensor and p.tensor.numel() and not p.tensor.requires_grad
            for p in layout.pieces
        ),
        "covered": not layout.ranks.groups or bool((layout.ranks.sum(count) == 1).all()),
        "in the mesh": bool(layout.ranks.groups),
    }


def survey_six_ranks():
    return {name: [survey(t) for t in tensors] for name, tensors in six_rank_cases().items()}


def test_pieces_hold_their_indices_and_cover_the_tensor_once():
    for rank, cases in enumerate(run_ranks(6, survey_six_ranks)):
        for name, surveys in cases.items():
            inside = name != "ranks outside the mesh" or rank in (1, 3, 4)
            expected = {"right": True, "plain": True, "covered": True, "in the mesh": inside}
            assert surveys == [expected] * len(surveys), (rank, name)


@pytest.mark.parametrize("rank", range(12))
def test_experts_split_on_two_axes_under_fsdp(rank):
    with fake_rank(rank, 12):
        mesh = init_device_mesh("cpu", (3, 2, 2), mesh_dim_names=("dp", "ep", "tp"))
        for rows in (*ROWS, 48):
            for inner in (Shard(0), Shard(1), Replicate()):
                local = spread((rows, 6), mesh["ep", "tp"], Shard(0), inner)
                weight = under_fsdp(local, mesh["dp"])
                pieces = layout_of(weight).pieces
                assert all(torch.equal(p.tensor, indices(rows, 6)[box(p)]) for p in pieces)
                assert sum(p.tensor.numel() for p in pieces) == weight.to_local().numel()


@pytest.mark.parametrize("shape", [(3, 2), (2, 3)])
@pytest.mark.parametrize("rank", range(6))
def test_stripes_under_fsdp_are_right_or_refused_where_torch_mislabels_them(rank, shape):
    with fake_rank(rank, 6):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        for rows in ROWS:
            local = spread((rows, 2), mesh["tp"], _StridedShard(0, split_factor=2))
            weight = under_fsdp(local, mesh["dp"])
            if isinstance(weight.placements[0], _StridedShard):
                pieces = layout_of(weight).pieces
                assert all(torch.equal(p.tensor, indices(rows, 2)[box(p)]) for p in pieces)
                assert sum(p.tensor.numel() for p in pieces) == weight.to_local().numel()
            else:
                with pytest.raises(ValueError, match="in which order"):
                    layout_of(weight)


@pytest.mark.parametrize("rank", range(4))
def test_a_flattened_dtensor_has_real_stripes(rank):
    with fake_rank(rank, 4):
        mesh = init_device_mesh("cpu", (2, 2))
        try:
            flat = spread((2, 4, 4), mesh, Shard(1), Shard(2)).view(32)
        except RuntimeError as error:
            if torch.__version__ >= "2.13" or "flatten" not in str(error):
                raise
            pytest.skip("this torch cannot flatten sharded dims")
        pieces = layout_of(flat).pieces
        assert sum(p.tensor.numel() for p in pieces) == 8
        assert all(torch.equal(p.tensor, indices(32)[box(p)]) for p in pieces)


def test_a_trillion_rows_on_meta_are_a_few_pieces():
    with fake_rank(777, 1024):
        mesh = init_device_mesh("cpu", (1024,))
        local = torch.empty(2**30, 4, device="meta")
        tensor = DTensor.from_local(
            local, mesh, [_StridedShard(0, split_factor=2)], shape=(2**40, 4), stride=(4, 1)
        )
        offsets = [piece.window.offsets for piece in layout_of(tensor).pieces]
    assert offsets == [(777 * 2**29, 0), (2**39 + 777 * 2**29, 0)]


def test_pieces_alias_the_live_data():
    with fake_rank(1, 2):
        weight = under_fsdp(indices(5, 2), init_device_mesh("cpu", (2,)))
        assert is_distributed(weight)
        layout_of(weight).pieces[0].tensor.fill_(-1)
        assert weight.to_local().tolist() == [[-1, -1], [-1, -1]]


def test_a_dtensor_may_list_its_shards():
    def listing(shards, offsets, mesh_shape):
        mesh = init_device_mesh("cpu", mesh_shape)
        local = LocalShardsWrapper(shards, offsets)
        return DTensor.from_local(local, mesh, shape=(3, 8), stride=(8, 1))

    whole = indices(3, 8)
    shards, offsets = [whole[:, :2], whole[:, 6:]], [(0, 0), (0, 6)]
    with fake_rank(1, 4):
        pieces = layout_of(listing(shards, offsets, (4,))).pieces
        assert [torch.equal(piece.tensor, whole[box(piece)]) for piece in pieces] == [True, True]
        assert layout_of(listing([], [], (4,))).pieces == ()
        with pytest.raises(TypeError, match="mesh of one axis"):
            layout_of(listing(shards, offsets, (2, 2)))


def test_bad_dtensors_are_refused():
    with fake_rank(1, 2):
        mesh = init_device_mesh("cpu", (2,))
        with pytest.raises(ValueError, match=r"Partial.*Redistribute"):
            layout_of(DTensor.from_local(torch.ones(2), mesh, [Partial()]))
        uneven = DTensor.from_local(torch.ones(4), mesh, [Shard(0)], shape=(5,), stride=(1,))
        with pytest.raises(ValueError, match=r"has shape \(4,\).*gives this rank \(2,\)"):
            layout_of(uneven)
        with pytest.raises(ValueError, match="window is for plain tensors"):
            layout_of(spread((4,), mesh, Shard(0)), Window((4,), (0,)))


@pytest.mark.parametrize(
    "tensor", [nn.Parameter(indices(3, 4)), indices(6, 4)[::2].t(), torch.tensor(1.0)]
)
def test_a_plain_tensor_is_one_piece(tensor):
    layout = layout_of(tensor)
    (piece,) = layout.pieces
    assert not is_distributed(tensor)
    assert piece.window == Window(tuple(tensor.shape), (0,) * tensor.dim())
    assert (piece.tensor.data_ptr(), piece.tensor.stride()) == (tensor.data_ptr(), tensor.stride())
    assert not piece.tensor.requires_grad
    assert (layout.ranks, layout.is_first_replica) == (Ranks(()), True)


def test_a_window_places_a_plain_tensor():
    window = Window((9, 4), (7, 1))
    layout = layout_of(torch.ones(2, 3), window)
    assert (layout.global_shape, layout.pieces[0].window) == ((9, 4), window)
    assert layout_of(torch.ones(0, 3), window).pieces == ()


@pytest.mark.parametrize("shape", [(3, 3), (2, 4), (2,), (2, 3, 1)])
def test_a_window_must_fit(shape):
    with pytest.raises(ValueError, match="window does not fit"):
        layout_of(torch.ones(shape), Window((9, 4), (7, 1)))


def test_arguments_of_the_wrong_type_are_named():
    with pytest.raises(TypeError, match="tensor must be"):
        layout_of([1.0])
    with pytest.raises(TypeError, match="window must be"):
        layout_of(torch.ones(2), ((4,), (0,)))
