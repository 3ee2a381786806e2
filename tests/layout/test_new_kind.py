"""One `ShardedKind` is all that a new kind of sharded tensor needs, for every job."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata

import shardinit
from shardinit import Key, init
from shardinit.layout import Layout, ShardedKind, has_no_values, layout_of, register_kind
from tests.support.bits import same_bits
from tests.support.ranks import run_ranks

SHAPE = (8, 6)


class Columns(torch.Tensor):
    """Each of two ranks holds three of the six columns."""

    def __new__(cls, mine):
        tensor = torch.Tensor._make_wrapper_subclass(cls, SHAPE, device=mine.device)
        tensor.mine = mine
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].mine)
        raise NotImplementedError(func)


class ColumnsKind(ShardedKind):
    def matches(self, tensor):
        return isinstance(tensor, Columns)

    def pieces(self, tensor):
        return Layout.of_shards(tensor, SHAPE, [(tensor.mine, (0, 3 * dist.get_rank()))])

    def local_tensors(self, tensor):
        return [tensor.mine]

    def spread_over(self, tensor):
        return dist.group.WORLD

    def allocate(self, tensor, memory_for):
        return Columns(memory_for(tensor.mine))

    def install_(self, tensor, values):
        torch._C._swap_tensor_impl(tensor, values.requires_grad_(tensor.requires_grad))
        tensor.mine, values.mine = values.mine, tensor.mine
        return values


def _columns():
    return Columns(torch.empty(8, 3, device="meta"))


def _sharded_tensor(*holders):
    """The top and the bottom half, on the ranks that `holders` name."""
    halves = [ShardMetadata([4 * i, 0], [4, 6], f"rank:{r}/meta") for i, r in enumerate(holders)]
    return sharded_tensor.empty(EnumerableShardingSpec(halves), *SHAPE)


def _layer(weight=None):
    layer = nn.Linear(6, 8, device="meta")
    if weight is not None:
        layer.weight = nn.Parameter(weight)
    return layer


def _assert_holds(tensor, whole):
    assert not has_no_values(tensor)
    assert all(same_bits(piece.tensor, whole[piece.slices]) for piece in layout_of(tensor).pieces)
    assert shardinit.fingerprint(tensor) == shardinit.fingerprint(whole)


def _check_every_job(make, folder, saved):
    plain, layer = _layer(), _layer(make())
    weight = layer.weight
    with pytest.raises(ValueError, match="seed is required"):
        shardinit.materialize(layer)
    assert layer.weight is weight
    assert has_no_values(weight)
    for model in (plain, layer):
        assert shardinit.materialize(model, seed=0)["weight"].shape == SHAPE
    assert layer.weight is weight
    _assert_holds(weight, plain.weight)

    for table in (weight, plain.weight):
        init.xavier_normal_(table, key=Key(0, "table"))
        shardinit.init_rows_(table, torch.tensor([2, 5]), nn.init.uniform_, key=Key(1, "rows"))
    _assert_holds(weight, plain.weight)

    shardinit.save(layer, folder)
    assert same_bits(load_file(folder / "model.safetensors")["weight"], plain.weight)

    beside_deferred = _layer(make())
    beside_deferred.bias = shardinit.defer(nn.Linear, 6, 8).bias
    for model in (layer, _layer(make()), beside_deferred):
        shardinit.load(model, saved)
        shardinit.materialize(model)
        _assert_holds(model.weight, load_file(saved)["weight"])

    replaced = shardinit.defer(nn.Linear, 6, 8)
    replaced.weight = nn.Parameter(make())
    with pytest.raises(shardinit.RecordingError, match="rules="):
        shardinit.materialize(replaced, seed=0)
    shardinit.materialize(replaced, seed=0, rules={"weight": "ones_"})
    _assert_holds(replaced.weight, torch.ones(SHAPE))

    layer.spare = make()
    with pytest.raises(shardinit.RecordingError, match="Register it as a parameter or a buffer"):
        shardinit.materialize(layer)


def _all_kinds(folder):
    register_kind(ColumnsKind)
    makers = [_columns, lambda: _sharded_tensor(1, 0), lambda: _sharded_tensor(1, 1)]
    for number, make in enumerate(makers):
        _check_every_job(make, folder / str(number), folder / "saved.safetensors")

    layer = _layer(_sharded_tensor(0, 1))
    shardinit.materialize(layer, seed=0, rules={"weight": "ones_"})
    whole = torch.empty(SHAPE) if dist.get_rank() == 0 else None
    with torch.no_grad():
        layer.weight.gather(0, whole)  # torch's own, which goes by the placements
    return whole


def test_a_new_kind_and_meta_sharded_tensors_behave_like_a_plain_tensor(tmp_path):
    save_file(nn.Linear(6, 8).state_dict(), tmp_path / "saved.safetensors")
    whole, _ = run_ranks(2, _all_kinds, tmp_path)
    assert torch.equal(whole, torch.ones(SHAPE))
