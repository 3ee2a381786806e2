"""`save` of plain models: the same files from any layout, in bounded memory, or all ranks raise."""

import argparse
import contextlib
import json
import os
import resource
import shutil
import signal

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, load_model
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from shardinit import CheckpointError, UninitializedError
from shardinit.exchange import all_to_all, rounds
from shardinit.formats import open_checkpoint
from shardinit.saving import weights_files, writer
from tests.support.bits import bytes_of
from tests.support.memory import MiB, peak_growth
from tests.support.models import Net
from tests.support.ranks import run_ranks

SMALL_FILES = 300e-6  # MB


def odd_net():
    torch.manual_seed(0)
    model = Net(3)
    model.head.weight = model.embed.weight
    model.register_buffer("count", torch.tensor(7))
    model.register_buffer("nothing", torch.empty(0, 2))
    model.register_buffer("mask", torch.rand(5, 3).t() > 0.5)
    model.register_buffer("tiny", torch.rand(7).to(torch.float8_e4m3fn))
    return model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def saved_bytes(folder):
    files = [load_file(path) for path in folder.glob("*.safetensors")]
    assert sum(map(len, files)) == len({key for file in files for key in file})
    return {key: bytes_of(tensor) for file in files for key, tensor in file.items()}


def state_bytes(model, without=()):
    return {key: bytes_of(v) for key, v in model.state_dict().items() if key not in without}


def test_one_process_writes_what_safetensors_and_materialize_read(tmp_path):
    model = odd_net()
    shardinit.save(model, tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert saved_bytes(tmp_path) == state_bytes(model, without=["head.weight"])
    opened = odd_net().requires_grad_(False)
    opened.head.weight.zero_()
    load_model(opened, tmp_path / "model.safetensors")
    again = shardinit.defer(odd_net)
    shardinit.materialize(again, checkpoint=tmp_path)
    assert state_bytes(opened) == state_bytes(again) == state_bytes(model)


def test_only_force_overwrites_and_other_files_stay(tmp_path):
    shardinit.save(odd_net(), tmp_path, max_file_mb=SMALL_FILES)
    (tmp_path / "notes.txt").write_text("mine")
    before, model = contents(tmp_path), nn.Linear(2, 2)
    with pytest.raises(CheckpointError, match="force=True"):
        shardinit.save(model, tmp_path)
    assert contents(tmp_path) == before
    shardinit.save(model, str(tmp_path), force=True)
    assert sorted(os.listdir(tmp_path)) == ["model.safetensors", "notes.txt"]
    assert saved_bytes(tmp_path) == state_bytes(model)


def with_buffer(tensor):
    model = nn.Linear(2, 2)
    model.register_buffer("odd", tensor)
    return model


@pytest.mark.parametrize(
    ("build", "options", "error", "message"),
    [
        (lambda: shardinit.defer(Net), {}, ValueError, "seed is required, since embed.weight"),
        (lambda: nn.LazyLinear(2), {}, UninitializedError, "no values"),
        (nn.ReLU, {}, CheckpointError, "ReLU has no parameter"),
        (lambda: Net().state_dict(), {}, TypeError, "not OrderedDict"),
        (Net, {"folder": None}, TypeError, "folder must be a path"),
        (Net, {"folder": ""}, ValueError, "folder must be a path"),
        (Net, {"folder": "s3://bucket/run"}, ValueError, "mounted file system"),
        (Net, {"max_file_mb": "5GB"}, TypeError, "such as 5000"),
        (Net, {"max_file_mb": 0}, ValueError, "positive"),
        (Net, {"process_group": 0}, TypeError, "process group"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(
    tmp_path, monkeypatch, build, options, error, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        shardinit.save(build(), **{"folder": "out"} | options)
    assert not os.listdir(tmp_path)


class Counting(nn.Linear):
    calls = None

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def counters():
    return nn.Sequential(Counting(2, 2), Counting(2, 2))


def reopened(folder):
    model = shardinit.defer(counters)
    assert not shardinit.materialize(model, checkpoint=folder).unused
    return model


@pytest.mark.parametrize(
    "calls",
    [
        None,
        "three",
        {"calls": 3, "scales": [torch.arange(3.0)]},
        torch.tensor([3, 4]),
        torch.empty(0, dtype=torch.uint8),
    ],
)
def test_extra_state_comes_back(tmp_path, calls):
    model = counters()
    model[0].calls = model[1].calls = calls
    shardinit.save(model, tmp_path, max_file_mb=SMALL_FILES)
    assert [repr(module.calls) for module in reopened(tmp_path)] == [repr(calls)] * 2


def test_extra_state_that_cannot_be_pickled_does_not_cost_the_weights(tmp_path):
    model = counters()
    model[0].calls, model[1].calls = {"count": lambda: 3}, {"count": 3}
    with pytest.raises(CheckpointError, match=r"weights are saved.* without 0\._extra_state:"):
        shardinit.save(model, tmp_path)
    again = reopened(tmp_path)
    assert torch.equal(again[0].weight, model[0].weight)
    assert [module.calls for module in again] == [None, {"count": 3}]
    model[0].calls = {"count": 4}
    shardinit.save(model, tmp_path, force=True)
    assert reopened(tmp_path)[0].calls == {"count": 4}


def test_loading_extra_state_runs_no_code_unless_its_class_is_allowed(tmp_path):
    model = counters()
    model[0].calls = argparse.Namespace(count=3)
    shardinit.save(model, tmp_path)
    with pytest.raises(CheckpointError, match=r"add_safe_globals\(\[argparse.Namespace"):
        reopened(tmp_path)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert reopened(tmp_path)[0].calls == model[0].calls


def fsdp(model, mesh, **options):
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def with_tensor_parallelism(model, mesh):
    plan = {"layers.0": ColwiseParallel(), "layers.1": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def stage_of(model, is_first):
    """Half of the model, with the names that it has in the whole."""
    for name in ["1", "2"] if is_first else ["0"]:
        model.layers.register_module(name, None)
    if not is_first:
        model.embed = model.head = None
    return model


def on_a_sub_mesh(model):
    mesh = DeviceMesh("cpu", [2, 3])
    model.layers[0].weight = nn.Parameter(
        distribute_tensor(model.layers[0].weight, mesh, [Shard(1)])
    )
    return model


def with_a_sharded_tensor(model):
    """As TorchRec does, give a table out in the state dict alone."""
    rank, rows = dist.get_rank(), model.layers[1].weight.detach()
    shards = []
    if rank % 2:
        place = ShardMetadata([3 * (rank // 2), 0], [3, 6], f"rank:{rank}/cpu")
        shards.append(LocalShard(rows[3 * (rank // 2) :][:3].clone(), place))
    table = init_from_local_shards(shards, 6, 6)
    rows.zero_()
    model.register_state_dict_post_hook(
        lambda _, state, *__: state.update({"layers.1.weight": table})
    )
    return model


def save_every_layout(root):
    # So small that every tensor takes several chunks, slices and collectives.
    writer._EXCHANGED_CHUNK_BYTES, rounds.SLICE_BYTES, all_to_all._SEND_BYTES = 160, 40, 64
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    stage = stage_of(odd_net(), grid["outer"].get_local_rank() == 0)
    layouts = {
        "copies": odd_net(),
        "fsdp": fsdp(odd_net(), line),
        "fsdp on the last dim": fsdp(
            odd_net(), grid["inner"], shard_placement_fn=lambda p: Shard(p.ndim - 1)
        ),
        "hsdp": fsdp(odd_net(), grid),
        "tp": with_tensor_parallelism(odd_net(), grid["inner"]),
        "fsdp and tp": fsdp(with_tensor_parallelism(odd_net(), grid["inner"]), grid["outer"]),
        "compiled": torch.compile(fsdp(odd_net(), line)),
        "pipeline": fully_shard(stage, mesh=grid["inner"]),
        "sharded tensor": with_a_sharded_tensor(odd_net()),
        "sub-mesh": on_a_sub_mesh(odd_net()),
    }
    half = grid["inner"].get_group()
    shardinit.save(layouts["tp"], root / f"half {dist.get_rank() // 2}", process_group=half)
    created, real = [], weights_files.create_staged
    weights_files.create_staged = lambda staging, name: created.append(name) or real(staging, name)
    layouts["fsdp"](torch.arange(3))  # leaves the root unsharded
    for name, model in layouts.items():
        created.clear()
        shardinit.save(model, root / name, max_file_mb=SMALL_FILES)
        assert (root / name / "model.safetensors.index.json").exists(), "returned too early"
    return list(layouts), created


def test_every_layout_gives_the_files_of_one_process(tmp_path):
    (layouts, _), *_ = results = run_ranks(4, save_every_layout, tmp_path)
    shardinit.save(odd_net(), tmp_path / "alone", max_file_mb=SMALL_FILES)
    expected = state_bytes(odd_net(), without=["head.weight"])
    assert saved_bytes(tmp_path / "alone") == expected
    for name in layouts:
        assert saved_bytes(tmp_path / name) == expected, name
        if name not in ("pipeline", "sub-mesh"):  # those list the tensors in another order
            assert contents(tmp_path / name) == contents(tmp_path / "alone"), name
    assert saved_bytes(tmp_path / "half 0") == saved_bytes(tmp_path / "half 1") == expected
    created = [names for _, names in results]
    assert sorted(name for names in created for name in names) == sorted(
        path.name for path in (tmp_path / "alone").glob("*.safetensors")
    )
    assert sum(map(bool, created)) >= 3, "ranks write side by side"


def sharded_rows(value, mesh, count=3):
    model = nn.ParameterList(torch.full((30, 100), value) for _ in range(count))
    for number, parameter in enumerate(model):
        model[number] = nn.Parameter(distribute_tensor(parameter.detach(), mesh, [Shard(0)]))
    return model


def fail_in_every_way(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (3,))
    writer._EXCHANGED_CHUNK_BYTES = 4000
    shardinit.save(sharded_rows(1.0, mesh), folder, max_file_mb=0.012)
    before, model = contents(folder), sharded_rows(2.0, mesh)

    def refused(error, message, model=model, **options):
        with pytest.raises(error, match=message):
            shardinit.save(
                model, **{"folder": folder, "force": True, "max_file_mb": 0.012} | options
            )
        dist.barrier()
        assert contents(folder) == before
        dist.barrier()

    refused(CheckpointError, "not empty", force=False)
    refused(CheckpointError, "disagree on folder: rank 0 has", folder=folder / str(rank))
    refused(TypeError, "max_file_mb", max_file_mb="1" if rank == 2 else 1)
    refused(ValueError, "seed is required", shardinit.defer(Net) if rank == 1 else Net())
    refused(CheckpointError, r"weight \(.* on ranks 0 and 1", nn.Linear(2, 2 + rank))
    torch.manual_seed(rank)
    with pytest.raises(CheckpointError, match=r"weight \(other values on ranks 0 and 1"):
        shardinit.save(nn.Linear(4, 4), folder.parent / "apart")
    alone = [dist.new_group([each]) for each in range(3)][rank]
    refused(ValueError, "outside process_group", process_group=alone)
    shardinit.save(nn.Linear(4, 4), folder.parent / f"own {rank}", process_group=alone)
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    refused(ValueError, "Redistribute", with_buffer(partial).requires_grad_(False))
    refused(CheckpointError, "shards of 2 do not add up", sharded_rows(2.0, mesh)[: 3 - rank // 2])

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        real = weights_files._append

        def append_within_a_limit(stream, data):
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
            try:
                real(stream, data)
                stream.flush()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        if rank == 1:
            patch.setattr(weights_files, "_append", append_within_a_limit)
        refused(CheckpointError, "Cannot write .*too large")

    with pytest.MonkeyPatch.context() as patch:
        create = weights_files.create_staged

        @contextlib.contextmanager
        def fail_to_close(staging, name):
            with contextlib.ExitStack() as stack:
                stack.callback(_raise, CheckpointError("A full disk fails every writer."))
                yield stack.enter_context(create(staging, name))

        patch.setattr(weights_files, "create_staged", fail_to_close)
        if rank == 1:
            patch.setattr(weights_files, "_append", lambda *_: _raise(OSError()))
        refused(CheckpointError, "fails every writer")

    for module, name, error in [
        (all_to_all, "copy_values_", MemoryError),  # as it packs for another rank
        (writer, "write_weights", KeyboardInterrupt),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            if rank == 2:
                patch.setattr(module, name, lambda *_, error=error: _raise(error("on one rank")))
            refused(error, "on one rank")
    stateful = nn.Sequential(Counting(2, 2), Counting(2, 2)).requires_grad_(False)
    for module in stateful:
        module.weight.zero_(), module.bias.zero_()
    stateful[0].calls, stateful[1].calls = "x" * (100 * rank + 1), {"sharded": model[0]}
    with pytest.raises(CheckpointError, match=r"without 1\._extra_state:"):
        shardinit.save(stateful, folder.parent / "stateful")
    assert reopened(folder.parent / "stateful")[0].calls == "x"

    shardinit.save(model, folder, force=True)
    assert (load_file(folder / "model.safetensors")["2"] == 2).all()


def _raise(error):
    raise error


def test_a_failure_on_one_rank_raises_on_all_and_changes_nothing(tmp_path):
    run_ranks(3, fail_in_every_way, tmp_path / "out")


def lose_a_rank(folder):
    model = sharded_rows(2.0, init_device_mesh("cpu", (2,)))
    if dist.get_rank() == 1:
        weights_files._append = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    shardinit.save(model, folder, max_file_mb=0.012, force=True)


def test_a_killed_rank_leaves_the_earlier_save(tmp_path):
    shardinit.save(model := odd_net(), tmp_path)
    with pytest.raises(AssertionError, match="-9"):
        run_ranks(2, lose_a_rank, tmp_path)
    assert saved_bytes(tmp_path) == state_bytes(model, without=["head.weight"])
    assert "embed.weight" in open_checkpoint(tmp_path).tensors
    shardinit.save(model, tmp_path, force=True)
    assert os.listdir(tmp_path) == ["model.safetensors"]


def save_running_statistics(root):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(3))
    model(torch.rand(4, 3) + dist.get_rank())
    (disk := root / f"node {dist.get_rank()}").mkdir()
    os.chdir(disk)
    shardinit.save(model, "out", max_file_mb=1e-6)
    return state_bytes(model.module)


def test_ddp_without_a_shared_disk_saves_the_first_ranks_buffers_on_its_node(tmp_path):
    first, second = run_ranks(2, save_running_statistics, tmp_path)
    assert first == saved_bytes(tmp_path / "node 0/out") != second
    assert not os.listdir(tmp_path / "node 1")


def save_one_large_tensor(folder):
    mesh, rows = init_device_mesh("cpu", (2,)), 40_000
    local = torch.arange(rows, dtype=torch.int32)[:, None].repeat(1, 1024) + rows * dist.get_rank()
    model = with_buffer(DTensor.from_local(local, mesh, [Shard(0)]))
    model.weight = model.bias = None
    model.register_buffer("copy", DTensor.from_local(torch.ones(2), mesh, [Replicate()]))
    with peak_growth() as growth:
        shardinit.save(model, folder, max_file_mb=100)
    return growth.bytes


def test_no_rank_holds_a_whole_tensor(tmp_path):
    assert max(run_ranks(2, save_one_large_tensor, tmp_path / "out")) <= 128 * MiB  # of 312
    homes = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    saved = load_file(tmp_path / "out" / homes["odd"])["odd"]
    assert torch.equal(saved, torch.arange(80_000, dtype=torch.int32)[:, None].expand_as(saved))
    shutil.rmtree(tmp_path / "out")
