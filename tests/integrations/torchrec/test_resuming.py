"""`Checkpoints` on models that TorchRec has sharded: in the same plan, and in others."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler
from torchrec import DataType, EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    data_parallel,
    grid_shard,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupStage

import shardinit
from shardinit import CheckpointError, Checkpoints, fingerprint
from shardinit.integrations.torchrec import distribute
from tests.integrations.torchrec import models
from tests.integrations.torchrec.models import COLUMNS, META, ROWS, SEED, Recommender, first_ranks

NAMES = ("a", "b", "c")
FIRST = {"a": row_wise(), "b": table_wise(1), "c": data_parallel()}
MOVED = {"a": table_wise(0), "b": row_wise(), "c": data_parallel()}
COLUMN_BLOCKS = {"a": column_wise([1, 1]), "b": column_wise([1, 0]), "c": data_parallel()}
PLANS = {"first": FIRST, "moved": MOVED, "columns": COLUMN_BLOCKS}


def _sharded(module, placements, group, kernel="fused", seed=SEED):
    """With no seed, TorchRec shards it without us."""
    sizes = {"local_size": min(2, group.size()), "world_size": group.size(), "device_type": "cpu"}
    plan = construct_module_sharding_plan(module.sparse, placements, **sizes)
    for sharding in plan.values():
        sharding.compute_kernel = "dense" if sharding.sharding_type == "data_parallel" else kernel
    options = {"env": ShardingEnv.from_process_group(group), "plan": ShardingPlan({"sparse": plan})}
    # Otherwise DDP reorders its buckets after its first steps, and with them a sum over four ranks.
    options["data_parallel_wrapper"] = DefaultDataParallelWrapper(
        static_graph=False, find_unused_parameters=True
    )
    if seed is None:
        return DistributedModelParallel(module, **options)
    return distribute(module, seed=seed, **options)


def _whole(tensor, group):
    """A sharded tensor, put together without shardinit."""
    if not hasattr(tensor, "local_shards"):
        return tensor.detach().clone()
    mine = [(s.metadata.shard_offsets, s.tensor.detach().clone()) for s in tensor.local_shards()]
    dist.all_gather_object(shards := [None] * group.size(), mine, group=group)
    return _joined(shard for each in shards for shard in each)


def _joined(shards):
    shards = list(shards)
    ends = [[at + size for at, size in zip(o, t.shape, strict=True)] for o, t in shards]
    whole = torch.zeros(torch.tensor(ends).amax(0).tolist(), dtype=shards[0][1].dtype)
    for (offsets, values), end in zip(shards, ends, strict=True):
        whole[tuple(map(slice, offsets, end))] = values
    return whole


def _fused_state(model, group):
    mine = [
        (key, shard.metadata.shard_offsets, shard.tensor.clone())
        for state in model.fused_optimizer.state.values()
        for key, tensor in state.items()
        for shard in tensor.local_shards()
    ]
    dist.all_gather_object(shards := [None] * group.size(), mine, group=group)
    shards = [shard for each in shards for shard in each]
    return {key: _joined(s[1:] for s in shards if s[0] == key) for key, *_ in shards}


def _assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class _Job:
    """The dense optimiser also gets the fused tables, which it never updates."""

    def __init__(self, folder, plan, group, kind=torch.optim.Adagrad, warms_up=False, **options):
        data_type = options.pop("data_type", DataType.FP32)
        module = Recommender(models.bags(*NAMES, data_type=data_type), META)
        if options.get("seed", SEED) is not None:
            module.head = shardinit.defer(nn.Linear, COLUMNS, 1)
        if kind is not None:
            apply_optimizer_in_backward(kind, list(module.sparse.parameters())[:2], {"lr": 0.1})
        self.group, self.model = group, _sharded(module, plan, group, **options)
        self.dense = KeyedOptimizerWrapper(dict(self.model.named_parameters()), torch.optim.Adam)
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, ("dense", self.dense)])
        if warms_up:
            self.optimizer = WarmupOptimizer(self.optimizer, [WarmupStage(max_iters=9, value=0.1)])
        self.state = {"optimizer": self.optimizer}
        if not warms_up:
            self.state["schedule"] = lr_scheduler.LambdaLR(self.optimizer, lambda at: 0.9**at)
        self.run = Checkpoints(folder, self.model, self.state, process_group=group)

    def train(self, start, stop):
        for step in range(start, stop):
            generator = torch.Generator().manual_seed(step)
            ids = torch.randint(ROWS, (3, 12), generator=generator)
            ids = ids.chunk(self.group.size(), dim=1)[self.group.rank()].flatten()
            self.optimizer.zero_grad()
            batch = KeyedJaggedTensor(list(NAMES), ids, lengths=torch.ones_like(ids))
            (self.model(batch) - 1).square().mean().backward()
            self.optimizer.step()
            if "schedule" in self.state:
                self.state["schedule"].step()

    def weights(self):
        return {name: _whole(t, self.group) for name, t in self.model.state_dict().items()}

    def values(self):
        dense = {
            name: {key: value.clone() for key, value in self.dense.state[p].items()}
            for name, p in self.dense.params.items()
            if p in self.dense.state
        }
        rates = [group["lr"] for group in self.dense.param_groups]
        return self.weights(), _fused_state(self.model, self.group), dense, rates


def _stopped_at_two(folder, plan=FIRST, **options):
    """Return the values after two steps, which are saved, and after four."""
    job = _Job(folder, plan, dist.group.WORLD, **options)
    at_first = fingerprint(job.model)
    with job.run as run:
        assert run.resume(seed=SEED + 1) == 0
        assert fingerprint(job.model) == at_first
        job.train(0, 2)
        run.save(2)
        at_two = job.values()
        job.train(2, 4)
    return at_two, job.values()


def _resumes(folder, options, others):
    at_two, at_four = _stopped_at_two(folder, **options)
    _assert_equal(load_file(folder / "step-00000002" / "model.safetensors"), at_two[0])
    assert at_two[1]
    assert all(state.any() for state in at_two[1].values())
    for plan, size, seed in [("first", 4, SEED + 2), *others]:
        if (group := first_ranks(size)) is None:
            continue
        job = _Job(folder, PLANS[plan], group, seed=seed, **options)
        with job.run as run:
            assert run.resume() == 2
        _assert_equal(job.values(), at_two)
        if (plan, size) == ("first", 4):
            job.train(2, 4)
            _assert_equal(job.values(), at_four)
        elif size == 4:
            job.train(2, 4)
            torch.testing.assert_close(job.values(), at_four, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "others"),
    [
        ({}, [("columns", 4, SEED), ("moved", 2, None)]),
        ({"kind": RowWiseAdagrad, "warms_up": True}, [("moved", 4, SEED), ("moved", 2, SEED)]),
    ],
    ids=["element-wise", "row-wise"],
)
def test_a_run_resumes_under_any_plan(on_ranks, tmp_path, options, others):
    on_ranks(_resumes, tmp_path, options, others)


def _bfloat16(folder):
    """FBGEMM cannot train these on the CPU."""
    job = _Job(folder, FIRST, dist.group.WORLD, data_type=DataType.BF16)
    for state in job.model.fused_optimizer.state.values():
        for tensor in state.values():
            tensor.local_shards()[0].tensor.uniform_()
    with job.run as run:
        run.save(1)
    other = _Job(folder, COLUMN_BLOCKS, dist.group.WORLD, data_type=DataType.BF16, seed=SEED + 1)
    with other.run as run:
        run.resume()
    assert other.weights()["sparse.embedding_bags.a.weight"].dtype == torch.bfloat16
    _assert_equal(other.values(), job.values())


def test_bfloat16_tables_keep_their_bits(on_ranks, tmp_path):
    on_ranks(_bfloat16, tmp_path)


def _refusals(folder):
    world, first = dist.group.WORLD, FIRST | {"a": grid_shard([0, 1])}
    at_two, _ = _stopped_at_two(folder, first, kind=RowWiseAdagrad)
    job = _Job(folder, FIRST | {"a": column_wise([3, 0])}, world, RowWiseAdagrad)
    with job.run as run:  # the same blocks of columns
        run.resume()
    _assert_equal(job.values(), at_two)

    for plan, kind, problem in [
        (FIRST, RowWiseAdagrad, r"started at \[0, 128\], and now start at \[0\]"),
        (first, torch.optim.Adagrad, "was exact_row_wise_adagrad.* now exact_adagrad"),
        (first | {"b": data_parallel()}, RowWiseAdagrad, "embedding_bags.b.weight"),
    ]:
        job = _Job(folder, plan, world, kind)
        before = job.weights()
        with job.run as run:
            with pytest.raises(CheckpointError, match=rf"{problem}.*skip=\['optimizer'\]"):
                run.resume()
            _assert_equal(job.weights(), before)
            assert run.resume(skip=["optimizer"]) == 2
        _assert_equal(job.weights(), at_two[0])
        assert not any(state.any() for state in job.values()[1].values())


def test_state_that_cannot_be_laid_out_anew_raises_with_a_way_on(on_ranks, tmp_path):
    on_ranks(_refusals, tmp_path)


def _dense_kernel(folder):
    plan, options = FIRST | {"a": column_wise([0, 2])}, {"kind": None, "kernel": "dense"}
    at_two, at_four = _stopped_at_two(folder, plan, **options)
    job = _Job(folder, plan, dist.group.WORLD, **options)
    with job.run as run:
        job.train(run.resume(), 4)
    _assert_equal(job.values(), at_four)
    # Each rank has parameters of the same shapes as before.
    job = _Job(folder, plan | {"a": column_wise([2, 0])}, dist.group.WORLD, **options)
    with job.run as run:
        with pytest.raises(CheckpointError, match="another layout"):
            run.resume()
        run.resume(skip="optimizer")
    _assert_equal(job.weights(), at_two[0])


def test_the_state_of_a_split_dense_table_needs_the_same_plan(on_ranks, tmp_path):
    on_ranks(_dense_kernel, tmp_path)


class _Zch(nn.Module):
    def __init__(self, kind):
        super().__init__()
        configs = [models.config("a", kind, rows=32)]
        policy = mc_modules.DistanceLFU_EvictionPolicy()
        id_map = mc_modules.MCHManagedCollisionModule(32, META, policy, 3, input_hash_size=64)
        collisions = mc_modules.ManagedCollisionCollection({"a": id_map}, configs)
        wrapper = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
        if kind is EmbeddingConfig:
            wrapper = mc_embedding_modules.ManagedCollisionEmbeddingCollection
        self.sparse = wrapper(models.collection(configs), collisions)

    def forward(self, ids):
        found = self.sparse(KeyedJaggedTensor(["a"], ids, lengths=torch.ones_like(ids)))[0]
        found = found.wait()["a"]
        return found if torch.is_tensor(found) else found.values()


def _zch_job(folder, group, kind=EmbeddingBagConfig, optimizer=torch.optim.SGD):
    """The fused optimiser is not in `state`, and is kept all the same."""
    module = _Zch(kind)
    apply_optimizer_in_backward(optimizer, module.parameters(), {"lr": 0.1})
    model = _sharded(module, {"a": row_wise()}, group)
    return model, Checkpoints(folder, model, {}, process_group=group)


def _train_zch(model, ids, steps):
    for step in steps:
        batch = ids if step < 3 else ids.roll(step)[::2]
        (model.train()(batch) - batch[:, None]).square().mean().backward()


def _by_id(model, group):
    """Each id's vector as a lookup gives it, its row's optimiser state, and its count."""
    state = {key.split(".")[-1]: _whole(t, group) for key, t in model.state_dict().items()}
    known = state["_mch_sorted_raw_ids"] != torch.iinfo(torch.int64).max
    ids, rows = state["_mch_sorted_raw_ids"][known], state["_mch_remapped_ids_mapping"]
    assert rows.sort().values.tolist() == list(range(32))
    with torch.no_grad():
        vectors = model.eval()(ids)
    _assert_equal(vectors, state["weight"][rows[known]])
    sums = _fused_state(model, group).get("a.momentum1", torch.zeros(32))[rows[known]]
    values = zip(vectors, sums, state["_mch_counts"][known], strict=True)
    return dict(zip(ids.tolist(), values, strict=True))


def _zch_resumes(folder, kind):
    # Ids beyond the hash size are dealt out to the ranks in another way than the others.
    ids = torch.tensor([60, 3, 41, 20, 9, 35, 50, 28, 21, 22, 101, 102, 103, 42])
    torch.manual_seed(dist.get_rank())
    model, run = _zch_job(folder, dist.group.WORLD, kind)
    with run:
        _train_zch(model, ids, range(5))
        run.save(5)  # between two evictions
        _train_zch(model, ids + 1, range(5, 8))
    at_eight = fingerprint(model)
    model, run = _zch_job(folder, dist.group.WORLD, kind)
    with run:
        _train_zch(model, ids + 1, range(run.resume(), 8))
    assert fingerprint(model) == at_eight

    # On the CPU, FBGEMM cannot evict a row with optimiser state. So admit no more ids from here on.
    model, run = _zch_job(folder, dist.group.WORLD, kind, RowWiseAdagrad)
    with run:
        run.resume(skip="_fused_optimizer")
        (model.eval()(ids) - 1).square().mean().backward()
        run.save(6)
    expected = _by_id(model, dist.group.WORLD)
    assert sorted(expected) == sorted(ids.tolist())
    assert all(total > 0 for _, total, _ in expected.values())

    for step, size in enumerate((2, 3, 1, 4), start=6):
        if (group := first_ranks(size)) is not None:
            model, run = _zch_job(folder, group, kind, RowWiseAdagrad)
            with run:
                assert run.resume() == step
                _assert_equal(_by_id(model, group), expected)
                run.save(step + 1)
        dist.barrier()


@pytest.mark.parametrize("kind", [EmbeddingBagConfig, EmbeddingConfig])
def test_ids_keep_their_vectors_on_any_number_of_ranks(on_ranks, tmp_path, kind):
    on_ranks(_zch_resumes, tmp_path, kind)


def _surplus(folder):
    if (group := first_ranks(2)) is not None:
        model, run = _zch_job(folder, group)
        with run:  # one rank of four would look up all ten, and has seven rows for them
            _train_zch(model, torch.cat([torch.arange(10), torch.arange(2, 9)]), range(3))
            run.save(3)
        expected = [{key: v for key, v in _by_id(model, group).items() if 2 <= key < 9}]
    else:
        expected = [None]
    dist.broadcast_object_list(expected)
    model, run = _zch_job(folder, dist.group.WORLD)
    before = fingerprint(model)
    with run:
        with pytest.raises(CheckpointError, match=r"3 of the 10 ids.*on 2 ranks.*'_surplus_ids'"):
            run.resume()
        assert fingerprint(model) == before
        run.resume(skip=["_surplus_ids"])
    _assert_equal(_by_id(model, dist.group.WORLD), expected[0])
    _train_zch(model, torch.tensor([20, 40]), range(3))
    assert sorted(_by_id(model, dist.group.WORLD)) == [*range(2, 9), 20, 40]


def test_ids_are_dropped_only_on_request_and_the_least_used_first(on_ranks, tmp_path):
    on_ranks(_surplus, tmp_path)
