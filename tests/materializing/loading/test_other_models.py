"""`load(model, other)` gives what `load_state_dict` gives in one process, in any layouts."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from shardinit import CheckpointError, RecordingError, UninitializedError
from shardinit.layout import local_tensors
from tests.docs.blocks import run_script, scripts_and_files
from tests.support.bits import model_bytes, same_bits, whole
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import run_ranks


class Net(nn.Module):
    def __init__(self, seed, *, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(13, 6)
        self.up, self.down = nn.Linear(6, 12), nn.Linear(12, 6)
        self.norm = nn.BatchNorm1d(6)
        self.head = nn.Linear(6, 13, bias=False)
        if tied:
            self.head.weight = self.embed.weight
        self.norm(torch.randn(4, 6))
        self.notes = {"seed": seed}

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embed(tokens))))

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def fsdp(model, mesh=None, **options):
    fully_shard(model.up, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def tensor_parallel(model, mesh):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def assert_same_state(model, expected):
    got, want = model.state_dict(), expected.state_dict()
    assert got.keys() == want.keys()
    for name, value in want.items():
        if isinstance(value, torch.Tensor):
            assert same_bits(whole(got[name]), whole(value)), name
        else:
            assert got[name] == value


def memory_of(model):
    tensors = [*model.parameters(), *model.buffers()]
    return [(id(t), local.data_ptr()) for t in tensors for local in local_tensors(t)]


def between_layouts():
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    layouts = [
        lambda model: model,
        lambda model: fsdp(model, line),
        lambda model: fsdp(model, grid),
        lambda model: tensor_parallel(model, line),
        lambda model: fsdp(tensor_parallel(model, grid["tp"]), grid["dp"]),
    ]
    for make_source in layouts:
        source = make_source(Net(1))
        for number, make_target in enumerate(layouts):
            dtype = torch.bfloat16 if number % 2 else torch.float32
            target = make_target(Net(2).to(dtype))
            before = memory_of(target)
            assert shardinit.load(target, source) is target
            assert memory_of(target) == before
            assert_same_state(target, Net(1).to(dtype))
        assert_same_state(source, Net(1))


def while_training():
    """A forward leaves the roots' gathered weights in their modules."""
    learner, eager, tokens = fsdp(Net(1)), Net(1), torch.arange(5)
    sampler = fsdp(Net(2, tied=False), reshard_after_forward=False)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (learner, eager)]
    for _ in range(2):
        for model, optimizer in zip((learner, eager), optimizers, strict=True):
            model(tokens).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            sampler(tokens), learner(tokens)
        with torch.inference_mode():
            shardinit.load(sampler, learner)
        with torch.no_grad():
            torch.testing.assert_close(sampler(tokens), eager(tokens))


def between_other_ranks():
    rank, world = dist.get_rank(), dist.group.WORLD
    first, second = DeviceMesh("cpu", [0, 1, 2]), DeviceMesh("cpu", [2, 3])
    learner = fsdp(Net(1), first) if rank < 3 else nn.Module()
    sampler = tensor_parallel(Net(2), second) if rank >= 2 else nn.Module()
    shardinit.load(sampler, learner, process_group=world)
    if rank >= 2:
        assert_same_state(sampler, Net(1))

    names = [["embed"], ["up", "norm"], ["down"], ["head"]][rank]
    stages = [nn.ModuleDict({name: getattr(Net(1), name)}) for name in names]
    shardinit.load(sampler := Net(2), stages, process_group=world)
    assert model_bytes(sampler) == model_bytes(Net(1))


def with_a_fault_on_one_rank():
    rank, learner, sampler = dist.get_rank(), fsdp(Net(1)), Net(2)
    if rank == 2:
        sampler.gate = nn.Linear(2, 2)
    before = model_bytes(sampler)
    with pytest.raises(CheckpointError, match=r"no values for 2 .* gate\.weight"):
        shardinit.load(sampler, learner)
    assert model_bytes(sampler) == before

    with pytest.raises(CheckpointError, match="different values") as raised:  # found as it reads
        shardinit.load(Net(2) if rank == 1 else nn.Module(), fsdp(Net(1, tied=False)))
    assert rank != 1 or "may now be overwritten" in "".join(raised.value.__notes__)

    with pytest.raises(CheckpointError, match="other values on ranks 0 and 3"):
        shardinit.load(fsdp(Net(2)), Net(rank // 3))

    shardinit.load(sampler, learner, allow_missing="gate.{*}")
    assert same_bits(sampler.up.weight, Net(1).up.weight)


def on_four_ranks():
    between_layouts()
    while_training()
    between_other_ranks()
    with_a_fault_on_one_rank()


def test_weights_go_between_any_layouts_and_ranks_fail_together():
    run_ranks(4, on_four_ranks)


def on_a_part_of_the_ranks():
    grid = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    seed = grid["pp"].get_local_rank()
    learner, sampler = fsdp(Net(seed), grid["dp"]), tensor_parallel(Net(2), grid["tp"])
    for _ in range(1 + seed):
        shardinit.load(sampler, learner)
    assert_same_state(sampler, Net(seed))


@pytest.mark.sweep
def test_only_the_ranks_of_the_meshes_take_part():
    run_ranks(8, on_a_part_of_the_ranks)


def peak_of_a_large_copy():
    def layer(dtype):
        return shardinit.defer(nn.Linear, 2**13, 2**13, bias=False, dtype=dtype)

    learner = fully_shard(layer(torch.float32))
    sampler = layer(torch.bfloat16) if dist.get_rank() == 0 else nn.Module()
    for seed, model in enumerate((learner, sampler)):
        shardinit.materialize(model, seed=seed)
    with peak_growth() as peak:
        shardinit.load(sampler, learner)
    shard = learner.weight.to_local().detach()
    ends = [None] * dist.get_world_size()
    dist.all_gather_object(ends, shard[[0, -1]].bfloat16())
    if dist.get_rank() == 0:
        rows = [
            row for start in range(0, 2**13, len(shard)) for row in (start, start + len(shard) - 1)
        ]
        assert same_bits(sampler.weight[rows], torch.cat(ends))
    return peak.bytes


@pytest.mark.sweep
def test_scratch_grows_neither_with_the_tensor_nor_with_the_number_of_senders():
    assert max(run_ranks(8, peak_of_a_large_copy)) < 64 * MiB  # of 256


def test_names_are_matched_as_those_of_a_checkpoint():
    model, wrapped = Net(2), nn.ModuleDict({"policy": Net(1)})
    with pytest.raises(CheckpointError, match=r"key_map=\{'policy.': ''\}"):
        shardinit.load(model, wrapped)
    assert_same_state(model, Net(2))
    assert_same_state(shardinit.load(model, wrapped, key_map={"policy.": ""}), Net(1))
    with pytest.raises(CheckpointError, match=r"weight is \[3, 2\] there and \[2, 2\]"):
        shardinit.load(nn.Linear(2, 2), nn.Linear(2, 3))
    with pytest.raises(CheckpointError, match=r"no place for 1 .* bias"):
        shardinit.load(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))


def test_load_hooks_run():
    def transpose(module, state, *_):
        state["weight"] = state["weight"].T * 2

    source, model = nn.Linear(3, 2, bias=False), nn.Linear(2, 3, bias=False)
    model.register_load_state_dict_pre_hook(transpose)
    assert torch.equal(shardinit.load(model, source).weight, source.weight.T * 2)


def test_the_models_may_share_a_tensor_only_if_it_keeps_its_values():
    source, model = Net(1), Net(2)
    model.up = source.up
    assert_same_state(shardinit.load(model, source), Net(1))
    pair = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    before = copy.deepcopy(pair)
    with pytest.raises(CheckpointError, match="overwritten while being read"):
        shardinit.load(pair, pair, key_map={"0": "1", "1": "0"})
    assert_same_state(pair, before)


def test_a_sparse_tensor_is_refused_and_can_be_left_out():
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    source.register_buffer("mask", torch.eye(2).to_sparse())
    model.register_buffer("mask", torch.eye(2))
    with pytest.raises(CheckpointError, match=r"quantised or sparse .* key_map=\{'mask': None\}"):
        shardinit.load(model, source)
    shardinit.load(model, source, key_map={"mask": None}, allow_missing="mask")
    assert same_bits(model.weight, source.weight)


def test_both_models_need_values():
    live, deferred = nn.Linear(2, 2), shardinit.defer(nn.Linear, 2, 2)
    for models in [(live, deferred), (deferred, live)]:
        with pytest.raises(UninitializedError, match="materialize first"):
            shardinit.load(*models)
    with pytest.raises(RecordingError, match="Inside defer"):
        shardinit.defer(lambda: shardinit.load(nn.Linear(2, 2), live))
    with pytest.raises(TypeError, match="not a str"):
        shardinit.load(live, ["a.safetensors"])


THE_GUIDE_IN_ONE_PROCESS = """
plain, mean = shardinit.defer(build), shardinit.defer(build)
shardinit.materialize(plain, seed=0, device="cpu")
shardinit.materialize(mean, seed=0, device="cpu")
optimizer, tokens = torch.optim.AdamW(plain.parameters(), lr=0.1), tokens.cpu()
for step in range(3):
    plain.zero_grad()
    nn.functional.cross_entropy(plain(tokens), tokens + 1).backward()
    optimizer.step()
    for average, weight in zip(mean.parameters(), plain.parameters()):
        average.data.lerp_(weight.data, 0.1)
torch.testing.assert_close(sampler.cpu().state_dict(), mean.bfloat16().state_dict())
"""


def test_the_guides_sampler_has_the_average_of_one_process(tmp_path):
    [script], _ = scripts_and_files("docs/guides/live-weights.md")
    assert len(run_script(script + THE_GUIDE_IN_ONE_PROCESS, tmp_path).splitlines()) == 6
