"""Each finding comes from really making its mistake with stock torch."""

import math
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from shardinit import Finding, audit, detect_syncs
from tests.checks.collectives import count_collectives
from tests.checks.dtypes import DTYPES
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import fake_rank, run_alone, run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def kinds(findings):
    return [(finding.name, finding.kind) for finding in findings]


def old_trunc_normal(*shape, mean=0.0, std=0.02, dtype=torch.bfloat16):
    """The inverse CDF between the default bounds, worked out in the tensor's own dtype."""
    low, high = (math.erf((bound - mean) / std / math.sqrt(2)) for bound in (-2, 2))
    tensor = torch.empty(shape, dtype=dtype).uniform_(low, high).erfinv_()
    return tensor.mul_(std * math.sqrt(2)).add_(mean).clamp_(-2, 2)


def sharded_linear(mesh, rows=32):
    return fully_shard(nn.Linear(24, rows, device="meta"), mesh=mesh)


def reset(model, seed):
    model.to_empty(device="cpu")
    torch.manual_seed(seed)
    model.reset_parameters()
    return model


def sharded_as(mesh, **tensors):
    return fully_shard(nn.ParameterDict(tensors), mesh=mesh)


def mistakes():
    rank = dist.get_rank()
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    models = {
        "never materialised": sharded_linear(line, rows=2),
        "one seed": reset(sharded_linear(line), 0),
        "one seed, uneven": reset(sharded_linear(line, rows=11), 0),
        "one seed, hsdp": reset(sharded_linear(grid), 0),
        "a seed for each rank, hsdp": reset(sharded_linear(grid), rank),
        "a seed for each rank, fsdp": reset(sharded_linear(line), rank),
    }

    model = models["materialised on one rank"] = sharded_linear(line)
    if rank == 0:
        reset(model, 0)

    torch.use_deterministic_algorithms(True)
    model = models["last rows left empty"] = sharded_linear(line).to_empty(device="cpu")
    torch.use_deterministic_algorithms(False)
    nn.init.zeros_(model.bias)
    if rank < 3:
        model.weight.data.to_local().zero_()

    model = models["plain buffer"] = reset(sharded_linear(line), rank)
    model.register_buffer("projection", torch.randn(8), persistent=False)

    model = models["ddp"] = DistributedDataParallel(nn.Linear(4, 4))
    nn.init.normal_(model.module.weight)

    torch.manual_seed(0)
    spec = ChunkShardingSpec(1, [f"rank:{rank}/cpu" for rank in range(4)])
    models["sharded tensor"] = holding(table=sharded_tensor.rand(spec, 8, 8))

    pair = DeviceMesh("cpu", [2, 3])
    model = models["on a sub-mesh"] = reset(sharded_linear(line), rank)
    model.register_buffer("part", distribute_tensor(torch.ones(8, 3), pair, [Shard(0)]))
    model.part.to_local().uniform_(generator=torch.Generator().manual_seed(1))

    torch.manual_seed(0)
    models["old trunc_normal_"] = sharded_as(grid, weight=old_trunc_normal(201, 100))
    models["patterns"] = sharded_as(
        line,
        constant=torch.ones(16, 64),
        identity=torch.eye(64),
        forget_gate=torch.eye(4)[1].repeat_interleave(64),
        tiled=torch.arange(1.0, 65).log().repeat(8, 1),
        few_signs=torch.tensor([1.0, -1, 1, -1, -1, 1, 1, 1]),
        two_rows=torch.randn(2, 300),
    )

    names = "abc" if rank != 2 else "acb"
    torch.manual_seed(0)
    layers = {name: nn.Linear(8, 8) for name in "abc"}
    model = models["another order"] = nn.Sequential(OrderedDict((n, layers[n]) for n in names))
    fully_shard(model, mesh=line)

    model = models["a module in a list"] = nn.LSTM(4, 4, device="meta")
    model.teacher = [nn.Linear(4, 16, bias=False, device="meta")]  # shaped like a sharded weight
    model.decayed = [model.weight_ih_l0]
    reset(fully_shard(model, mesh=line), rank)

    findings = {name: audit(model) for name, model in models.items()}
    torch.manual_seed(rank)
    plain = nn.Linear(2, 2, bias=False)
    findings["plain model"] = audit(plain)
    findings["plain model, with a group"] = audit(plain, process_group=dist.group.WORLD)
    stage = holding(**{f"stage{rank}": torch.tensor([0.0]) / (rank != 2)})
    findings["pipeline stages"] = audit(stage, process_group=dist.group.WORLD)
    stacks = [nn.Sequential(*(nn.Linear(16, 16) for _ in range(n))) for n in (2, 20)]
    return findings, [count_collectives(audit, fully_shard(m, mesh=grid)) for m in stacks]


def both(kind):
    return [("bias", kind), ("weight", kind)]


EXPECTED = {
    "never materialised": both("meta"),
    "materialised on one rank": both("meta"),
    "one seed": both("duplicate_shards"),
    "one seed, uneven": both("duplicate_shards"),
    "one seed, hsdp": both("duplicate_shards"),
    "a seed for each rank, hsdp": both("replica_mismatch"),
    "a seed for each rank, fsdp": [],
    "last rows left empty": [("weight", "nan")],
    "plain buffer": [("projection", "replica_mismatch")],
    "ddp": [("weight", "replica_mismatch")],
    "sharded tensor": [("table", "duplicate_shards")],
    "on a sub-mesh": [("part", "duplicate_shards")],
    "old trunc_normal_": [("weight", "outliers")],
    "patterns": [],
    "another order": [("c.weight", "order_mismatch")],
    "a module in a list": [("teacher.0.weight", "meta")],
    "plain model": [],
    "plain model, with a group": [("weight", "replica_mismatch")],
    "pipeline stages": [("stage2", "nan")],
}


@pytest.fixture(scope="module")
def results():
    return run_ranks(4, mistakes)


@pytest.mark.parametrize("case", EXPECTED)
def test_every_rank_gets_the_same_findings(results, case):
    lists = [findings[case] for findings, _ in results]
    assert kinds(lists[0]) == EXPECTED[case]
    assert lists == [lists[0]] * 4


def test_details_count_values_and_name_ranks(results):
    findings = results[0][0]
    assert str(findings["last rows left empty"][0]) == "weight: nan: 192 of 768 values are NaN"
    assert findings["one seed"][0].detail.endswith("the same bytes, on ranks 0, 1, 2, 3")
    mismatch = findings["a seed for each rank, hsdp"][0]
    assert mismatch.detail == "the copy on ranks 2, 3 differs from that on ranks 0, 1"
    (order,) = findings["another order"]
    assert order.detail == "it comes before b.weight on rank 2, but after it on rank 0"


def test_outliers_do_not_depend_on_the_layout(results):
    weight = old_trunc_normal(201, 100)
    (finding,) = audit(holding(weight=weight))
    assert finding.detail.startswith(f"{int((weight.abs() == 2).sum())} of 20100 values")
    assert results[0][0]["old trunc_normal_"] == [finding]


def test_collectives_do_not_grow_with_the_model(results):
    small, large = results[0][1]
    assert 0 < small == large


@pytest.mark.parametrize(("mean", "std"), [(0, 0.0125), (0, 0.1), (1, 0.02)])
def test_the_old_samplers_outliers_are_found(mean, std):
    assert kinds(audit(holding(w=old_trunc_normal(100, 100, mean=mean, std=std)))) == [
        ("w", "outliers")
    ]


@pytest.mark.parametrize("value", [-2, math.inf])
def test_one_outlier_in_a_million_is_found(value):
    weight = torch.randn(1000, 1000) * 0.02
    weight[876, 543] = value
    assert kinds(audit(holding(w=weight))) == [("w", "outliers")]


HEALTHY = {
    "normal": lambda t: t.normal_(),
    "normal around one": lambda t: t.normal_(1, 0.02),
    "uniform": lambda t: t.uniform_(-1, 1),
    "exponential": lambda t: t.exponential_(),
    "log-normal": lambda t: t.log_normal_(),
    "cauchy": lambda t: t.cauchy_(),
    "sparse": lambda t: t.normal_().mul_(torch.rand(t.shape) < 0.02),
    "mask": lambda t: t.fill_(-math.inf).triu_(1),
    "identity": nn.init.eye_,
    "geometric series": lambda t: t.copy_(torch.logspace(0, -6, t.numel()).view(t.shape)),
}


@pytest.mark.parametrize("fill", HEALTHY.values(), ids=HEALTHY)
def test_healthy_tensors_have_no_outliers(fill):
    sizes = [16] * 20 + [100] * 5 + [500]
    tensors = [
        fill(torch.empty(n, n, dtype=d)) for n in sizes for d in (torch.float, torch.bfloat16)
    ]
    assert audit(nn.ParameterList(tensors)) == []


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_is_found_in_every_dtype_that_has_one(dtype):
    tensor = torch.zeros(300 * dtype.itemsize, dtype=torch.uint8).view(dtype)
    assert audit(holding(t=tensor)) == []
    if dtype.is_complex or (dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2):
        tensor[7] = math.nan
        assert audit(holding(t=tensor)) == [Finding("t", "nan", "1 of 300 values are NaN")]


def test_ties_attributes_and_odd_tensors():
    model = nn.Sequential(nn.Linear(2, 2, bias=False, device="meta"), nn.LazyLinear(2, bias=False))
    model.append(holding(sparse=torch.eye(20).to_sparse(), none=None, empty=torch.ones(0)))
    model[2].tied, model[2].scale = model[0].weight, torch.ones(1, device="meta")
    assert kinds(audit(model)) == [("0.weight", "meta"), ("1.weight", "meta"), ("2.scale", "meta")]
    assert audit(nn.ReLU()) == []
    with pytest.raises(TypeError, match="model must be"):
        audit(torch.ones(1))


def test_meta_tensors_are_found_in_lists_and_dicts():
    model = nn.Linear(2, 2)
    model.cache = [torch.ones(2), torch.ones(2, device="meta")]
    model.tables = {"cos": (nn.Parameter(torch.ones(2, device="meta")),)}
    model.teacher = [nn.Linear(2, 2, bias=False, device="meta")]
    model.decayed = [model.weight]
    model.as_built = SimpleNamespace(weight=nn.Parameter(torch.ones(2, 2, device="meta")))
    names = ["cache.1", "tables.cos.0", "teacher.0.weight"]
    assert kinds(audit(model)) == [(name, "meta") for name in names]


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_findings_and_waits_no_more_for_a_larger_tensor():
    waits = []
    for size in (2**22 + 5, 3 * 2**22):
        weight = torch.randn(size).bfloat16()
        weight[7], weight[-1] = 1000, math.nan
        expected, model = audit(holding(w=weight)), holding(w=weight.cuda())
        with detect_syncs(device="cuda") as syncs:
            assert audit(model) == expected
        waits.append(len(syncs))
    assert kinds(expected) == [("w", "nan"), ("w", "outliers")]
    assert waits[0] == waits[1]


def test_it_runs_on_the_fake_group():
    with fake_rank(777, 1024):
        assert audit(reset(sharded_linear(init_device_mesh("cpu", (1024,)), 4096), 0)) == []


def growth():
    torch.set_num_threads(1)
    weight = torch.empty(2**13, 2**13, dtype=torch.bfloat16).copy_(torch.randn(2**13))
    weight[:, 5] = 1000
    audit(holding(w=weight[:100]))
    with peak_growth() as peak:
        assert kinds(audit(holding(w=weight))) == [("w", "outliers")]
    return peak.bytes


def test_memory_is_bounded():
    assert run_alone(growth) < 16 * MiB
