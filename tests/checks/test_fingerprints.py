import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import shard_parameter
from torch.distributed._shard.sharded_tensor import state_dict_hook
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.parallel import DistributedDataParallel

from shardinit import UninitializedError, deterministic, fingerprint
from tests.checks import reference
from tests.checks.collectives import count_collectives
from tests.checks.dtypes import DTYPES
from tests.support.bits import bytes_of
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import fake_rank, run_alone, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


def raw_bytes(tensor):
    # Torch cannot copy its sub-byte integers as they are.
    return bytes_of(tensor.view(torch.uint8) if tensor.dtype.itemsize == 1 else tensor)


def by_definition(tensors):
    return reference.fingerprint_of(
        {
            name: (str(t.dtype)[len("torch.") :], t.dtype.itemsize, t.shape, raw_bytes(t))
            for name, t in tensors.items()
        }
    )


def counting_bytes(dtype, *shape):
    count = torch.Size(shape).numel() * dtype.itemsize
    data = torch.arange(count) * 37 % (2 if dtype == torch.bool else 256)
    return data.to(torch.uint8).view(dtype).view(shape)


def pinned_model():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    model[0].weight.data = torch.arange(6.0).view(2, 3)
    model[0].bias.data = torch.tensor([-1, 0.5], dtype=torch.bfloat16)
    model.register_buffer("größe", torch.tensor([[True], [False]]))
    model.register_buffer("scratch", torch.ones(3), persistent=False)
    model.tied = model[0].weight
    return model


PINNED = [
    (nn.Module, "v1:cae66941d9efbd404e4d88758ea67670"),
    (lambda: torch.arange(6.0).view(2, 3), "v1:1618ef665384e10a822a620f0e622d6a"),
    (lambda: torch.tensor(-1), "v1:fb270607ef832d4c3b931b5cbcfe5261"),
    (lambda: torch.zeros(0, 5, dtype=torch.float16), "v1:533f7fe2ad3bc580d9bf025f69c3e0ea"),
    (lambda: counting_bytes(torch.bfloat16, 100, 7), "v1:c1246fc9550c10a4e516cd3410787ea7"),
    (lambda: counting_bytes(torch.bits8, 1000), "v1:c63362f6702b1aa961fcfed7cc8f643d"),
    (lambda: counting_bytes(torch.complex128, 5, 3), "v1:b9e311ad2e71caa376b401a3fb5013cd"),
    (pinned_model, "v1:53ae0491480ef21459cea20dd1a259ae"),
]


@pytest.mark.parametrize(("build", "pinned"), PINNED)
def test_version_1_never_changes(build, pinned):
    assert fingerprint(build()) == pinned


def test_the_reference_gives_the_published_splitmix64_outputs():
    outputs = [reference.word_hash(index, 1234567) for index in range(3)]
    assert outputs == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_follows_the_definition(dtype):
    tensor = counting_bytes(dtype, 5, 41)
    expected = by_definition({"": tensor})
    assert fingerprint(tensor) == expected
    with deterministic():
        assert fingerprint(tensor) == expected


def test_a_model_follows_the_definition():
    model = pinned_model()
    assert fingerprint(model) == by_definition(model.state_dict())


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.t(),
        lambda t: t[::2, 1::3],
        lambda t: t[:1].expand(4, -1),
        lambda t: t[2, 3],
        lambda t: t.conj(),
        lambda t: t.conj().imag,
    ],
)
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)
def test_views_count_by_their_values(view, dtype):
    tensor = view(torch.randn(6, 8, dtype=dtype))
    assert fingerprint(tensor) == by_definition({"": tensor.resolve_conj().resolve_neg()})


def test_every_kind_of_change_shows():
    tensor = torch.arange(6.0).view(2, 3)
    nudged, negative_zero = tensor.clone(), tensor.clone()
    nudged.view(torch.int32)[1, 2] ^= 1
    negative_zero[0, 0] = -0.0
    variants = [tensor, nudged, negative_zero, tensor.flip(0), tensor.view(3, 2)]
    variants += [tensor.view(torch.int32), tensor.double()]
    variants += [nn.ParameterDict({name: tensor}) for name in "ab"]
    variants += [nn.ParameterList(pair) for pair in [(tensor, nudged), (nudged, tensor)]]
    assert len(set(map(fingerprint, variants))) == len(variants)


class HasExtraState(nn.Module):
    def get_extra_state(self):
        return torch.rand(2)


def test_ties_unsaved_buffers_and_extra_state_do_not_show():
    model = pinned_model()
    expected = fingerprint(model)
    model.tied = nn.Parameter(model.tied.clone(), requires_grad=False)
    model.scratch = torch.empty(9, device="meta")
    model.append(HasExtraState())
    assert fingerprint(model) == expected


def test_tensors_without_values_are_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"), nn.LazyLinear(2))
    with pytest.raises(UninitializedError, match=r"in 1.weight, 1.bias, 2.weight.*materialize"):
        fingerprint(model)


def test_other_inputs_are_refused():
    with pytest.raises(TypeError, match="sparse"):
        fingerprint(torch.eye(2).to_sparse())
    with pytest.raises(TypeError, match="module or a tensor"):
        fingerprint([torch.ones(1)])
    with pytest.raises(TypeError, match="process_group"):
        fingerprint(torch.ones(1), process_group="world")


def build(layers=3):
    torch.manual_seed(0)
    sizes = [6, 13, 5, *[2] * (layers - 2)]
    model = nn.Sequential(*map(nn.Linear, sizes, sizes[1:]))
    model.register_buffer("steps", torch.arange(3))
    return model


def spread(module, name, mesh, *placements):
    tensor = distribute_tensor(getattr(module, name).data, mesh, placements, src_data_rank=None)
    setattr(module, name, nn.Parameter(tensor))


def error_of(*args, **kwargs):
    try:
        return fingerprint(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def every_layout():
    rank, world = dist.get_rank(), dist.group.WORLD
    line, pair = init_device_mesh("cpu", (4,)), DeviceMesh("cpu", [1, 3])
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    models = {
        "fsdp": fully_shard(build(), mesh=line),
        "hsdp": fully_shard(build(), mesh=grid),
        "tp": parallelize_module(build(), grid["tp"], styles),
        "tp under fsdp": fully_shard(
            parallelize_module(build(), grid["tp"], styles), mesh=grid["dp"]
        ),
        "ddp": DistributedDataParallel(build()),
    }

    model = models["wrappers"] = build()
    model[0] = checkpoint_wrapper(model[0])
    model[1] = torch.compile(DistributedDataParallel(model[1]), backend="eager")
    models["wrappers"] = torch.compile(DistributedDataParallel(model), backend="eager")

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model = fully_shard(build(), mesh=line, mp_policy=policy, reshard_after_forward=False)
    model(torch.ones(6))
    models["left unsharded in bf16 by forward"] = model

    model = models["several meshes"] = build()
    spread(model[0], "weight", line, _StridedShard(0, split_factor=2))
    spread(model[1], "weight", grid["tp"], Shard(1))
    spread(model[1], "bias", pair, Shard(0))
    spread(model[2], "weight", grid, Replicate(), Replicate())

    model = models["sharded tensor"] = build()
    shard_parameter(
        model[0], "weight", ChunkShardingSpec(1, [f"rank:{r}/cpu" for r in (2, 0, 3, 1)])
    )
    model._register_state_dict_hook(state_dict_hook)

    model = models["later replicas differ"] = fully_shard(build(), mesh=grid)
    model.steps += rank
    model[0].weight.data.to_local().add_(rank // 2)

    same = {name: fingerprint(model) for name, model in models.items()}
    stage = build()
    for layer in range(1 - rank % 2, 3, 2):
        stage[layer] = nn.Identity()
    same["pipeline stages"] = fingerprint(fully_shard(stage, mesh=grid["dp"]), process_group=world)

    on_pair = distribute_tensor(torch.arange(5.0), pair, [Shard(0)], src_data_rank=None)
    partly_meta, renamed, resized = (fully_shard(build(), mesh=line) for _ in range(3))
    partly_meta.steps = torch.ones(3, device="meta" if rank == 2 else "cpu")
    renamed.add_module("extra", fully_shard(nn.Linear(2, 2 + rank // 3), mesh=line))
    resized.steps = torch.ones(rank + 1)
    return {
        "same": same,
        "sub-mesh": error_of(on_pair),
        "sub-mesh, all ranks": fingerprint(on_pair, process_group=world),
        "errors": [error_of(model) for model in (partly_meta, renamed, resized)],
        "collectives": [
            count_collectives(fingerprint, fully_shard(build(layers), mesh=grid))
            for layers in (3, 30)
        ],
    }


@pytest.fixture(scope="module")
def results():
    return run_ranks(4, every_layout)


def test_every_layout_wrapper_and_rank_gives_the_unsharded_fingerprint(results):
    expected = by_definition(build().state_dict())
    for result in results:
        assert result["same"] == dict.fromkeys(result["same"], expected)


def test_ranks_outside_a_mesh_need_a_process_group(results):
    expected = fingerprint(torch.arange(5.0))
    assert [result["sub-mesh, all ranks"] for result in results] == [expected] * 4
    assert [result["sub-mesh"] for result in results[1::2]] == [expected] * 2
    assert all("outside the mesh" in result["sub-mesh"] for result in results[::2])


def test_ranks_fail_together(results):
    meta, renamed, resized = results[0]["errors"]
    assert meta.startswith("UninitializedError: No values to fingerprint in steps")
    assert "do not hold tensors of the same names and global shapes" in renamed
    assert "steps is float32 (2,) on rank 1, but float32 (1,)" in resized
    assert all(result["errors"] == results[0]["errors"] for result in results)


def test_collectives_do_not_grow_with_the_model(results):
    small, large = results[0]["collectives"]
    assert 0 < small == large


def test_the_fake_group_gives_a_shards_own_sum():
    local = torch.arange(4.0)
    with fake_rank(777, 1024):
        tensor = DTensor.from_local(local, init_device_mesh("cpu", (1024,)), [Shard(0)])
        before = fingerprint(tensor)
        local[0] = 9
        assert fingerprint(tensor) != before


def growth():
    torch.set_num_threads(1)
    tensor = torch.ones(2**13, 2**13)
    fingerprint(tensor[:600])
    with peak_growth() as peak:
        fingerprint(tensor), fingerprint(tensor.t()[1:]), fingerprint(torch._neg_view(tensor))
    return peak.bytes


def test_memory_is_bounded():
    assert run_alone(growth) < 16 * MiB
