"""`materialize(checkpoint=...)` on plain modules, alone and on real ranks."""

import json
import os
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit
from shardinit import CheckpointError
from tests.support.bits import model_bytes, same_bits
from tests.support.memory import MiB, peak_growth
from tests.support.ranks import fake_rank, run_alone, run_ranks


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 6)
        self.up = nn.Linear(6, 10)
        self.norm = nn.BatchNorm1d(10)
        self.down = nn.Linear(10, 6)
        self.head = nn.Linear(6, 13, bias=False)
        self.head.weight = self.embed.weight
        self.score = nn.Linear(6, 2)
        self.register_buffer("table", torch.arange(5.0), persistent=False)


def trained():
    torch.manual_seed(1)
    model = Net()
    model.norm(torch.randn(4, 10))
    return model


def state(*, without=(), prefix="", **changes):
    tensors = trained().state_dict() | {key.replace("__", "."): v for key, v in changes.items()}
    return {prefix + k: v.clone() for k, v in tensors.items() if k not in without}


@pytest.fixture
def load(tmp_path):
    def load(tensors, build=Net, **options):
        save_file(tensors, tmp_path / "model.safetensors")
        model = shardinit.defer(build)
        return model, shardinit.materialize(model, checkpoint=tmp_path, **options)

    return load


def test_a_whole_checkpoint_needs_no_seed_and_leaves_computed_buffers_to_their_recipes(load):
    model, report = load(state(table=torch.zeros(5), extra=torch.ones(1)))
    assert model_bytes(model) == model_bytes(trained())
    assert model.head.weight is model.embed.weight
    assert set(report.unused) == {"table", "extra"}
    assert report.initialized == ("table",)
    assert {"embed.weight", "norm.num_batches_tracked"} <= set(report.loaded)


def test_values_take_the_models_dtype(load):
    model, _ = load(state(), lambda: Net().bfloat16())
    assert model_bytes(model) == model_bytes(trained().bfloat16())


@pytest.mark.parametrize("absent", ["embed.weight", "head.weight"])
def test_either_name_of_a_tie_will_do(load, absent):
    assert model_bytes(load(state(without=[absent]))[0]) == model_bytes(trained())


def test_a_tie_with_two_values_is_refused_until_one_is_left_out(load):
    tensors = state()
    tensors["head.weight"][-1, -1] += 1
    with pytest.raises(CheckpointError, match=r"ties embed\.weight, head\.weight"):
        load(tensors)
    model, report = load(tensors, key_map={"head.weight": None})
    assert model_bytes(model) == model_bytes(trained())
    assert report.unused == ("head.weight",)


@pytest.mark.parametrize(
    ("absent", "allowed"),
    [
        (["score.weight", "score.bias"], ["score"]),
        (["up.bias"], "up.bias"),
        (["up.bias"], ["Linear"]),
    ],
)
def test_what_is_missing_is_an_error_or_else_gets_the_fresh_values(load, absent, allowed):
    with pytest.raises(CheckpointError, match=f"{', '.join(absent)}.*allow_missing"):
        load(state(without=absent), seed=5, allow_missing=["down"])
    fresh = shardinit.defer(Net)
    shardinit.materialize(fresh, seed=5)
    model, report = load(state(without=absent), seed=5, allow_missing=allowed)
    expected = model_bytes(trained()) | {name: model_bytes(fresh)[name] for name in absent}
    assert model_bytes(model) == expected
    assert set(report.initialized) == {*absent, "table"}


def test_nested_keys_need_a_key_map_even_if_all_may_be_missing(load):
    with pytest.raises(CheckpointError, match=r"key_map=\{'app\.model\.': ''\}"):
        load(state(prefix="app.model."), seed=0, allow_missing=["Net"])
    model, _ = load(state(prefix="app.model."), key_map={"app.model.": ""})
    assert model_bytes(model) == model_bytes(trained())


def test_a_rule_takes_a_tensor_of_another_shape_from_the_checkpoint(load):
    model, report = load(state(score__bias=torch.ones(7)), rules={"score.bias": "nn.init.zeros_"})
    assert same_bits(model.score.bias, torch.zeros(2))
    assert report.unused == ("score.bias",)


@pytest.mark.parametrize(
    "changes",
    [
        {"up__weight": torch.ones(10, 6, dtype=torch.int8)},
        {"up__weight": torch.ones(10, 6).to(torch.float8_e4m3fn), "up__scale_inv": torch.ones(1)},
        {"norm__num_batches_tracked": torch.tensor(0.5)},
    ],
)
def test_a_cast_that_changes_the_meaning_is_refused(load, changes):
    with pytest.raises(CheckpointError, match="a cast would change the meaning"):
        load(state(**changes))


def sharded():
    """Tensor parallel under FSDP2, so windows are strided, uneven, and in columns too."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = shardinit.defer(Net)
    parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    model.up = checkpoint_wrapper(model.up)
    return fully_shard(model, mesh=mesh["dp"])


def load_on_ranks(root):
    results = {}
    for name in ("good", "wrapped"):
        model = sharded()
        shardinit.materialize(model, checkpoint=root / name)
        results[name] = canonical_bytes(model)

    dcp.save({"app": {"model": model.state_dict(), "step": 3}}, checkpoint_id=root / "dcp")
    model = fully_shard(shardinit.defer(Net))
    shardinit.materialize(model, checkpoint=root / "dcp", key_map={"app.model.": ""})
    results["dcp"] = canonical_bytes(model)

    for name in FAULTS:
        model, is_odd_one = sharded(), dist.get_rank() == 3
        folder = name.removeprefix("one rank: ") if is_odd_one or ":" not in name else "good"
        with pytest.raises(shardinit.Error) as caught:
            shardinit.materialize(model, checkpoint=root / folder)
        stayed_deferred = all(tensor.is_meta for tensor in [*model.parameters(), *model.buffers()])
        shardinit.materialize(model, checkpoint=root / "good")
        results[name] = caught.type, str(caught.value), stayed_deferred, canonical_bytes(model)
    return results


def canonical_bytes(model):
    return {k.replace("._checkpoint_wrapped_module", ""): v for k, v in model_bytes(model).items()}


FAULTS = {
    "shape": "up.weight is [6, 10] there and [10, 6] in the model",
    "truncated": "is truncated",
    "lost": "which is missing",
    "outside": "outside its folder",
    "untied": "different values",  # in the last row only, and found only while filling
    "one rank: truncated": "is truncated",
    "one rank: absent": "does not exist",
    "one rank: later step": "",
}


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    root, untied = tmp_path_factory.mktemp("checkpoints"), state()
    untied["head.weight"][-1] += 1
    wrapped = state(prefix="module._orig_mod.")
    for name, tensors in {
        "good": state(),
        "wrapped": {
            k.replace("down", "down._checkpoint_wrapped_module"): wrapped[k] for k in wrapped
        },
        "shape": state(up__weight=torch.ones(6, 10)),
        "untied": untied,
        "later step": {key: value + 1 for key, value in state().items()},
    }.items():
        (root / name).mkdir()
        save_file(tensors, root / name / "model.safetensors")
    os.truncate(shutil.copytree(root / "good", root / "truncated") / "model.safetensors", 1500)
    for name, file in {"lost": "a.safetensors", "outside": "../good/model.safetensors"}.items():
        (root / name).mkdir()
        index = {"weight_map": dict.fromkeys(state(), file)}
        (root / name / "model.safetensors.index.json").write_text(json.dumps(index))
    return run_ranks(4, load_on_ranks, root)


@pytest.mark.parametrize("name", ["good", "wrapped", "dcp"])
def test_ranks_load_their_windows(on_ranks, name):
    assert [rank[name] for rank in on_ranks] == [model_bytes(trained())] * 4


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_reaches_every_rank_and_the_call_can_be_made_again(on_ranks, name):
    for kind, message, stayed_deferred, afterwards in (rank[name] for rank in on_ranks):
        assert kind is CheckpointError or name == "one rank: later step"
        assert FAULTS[name] in message
        assert stayed_deferred
        assert afterwards == model_bytes(trained())


def growth_as_one_of_two_ranks(folder):
    with fake_rank(1, 2):
        model = fully_shard(shardinit.defer(nn.Embedding, 2**16, 1024))
        with peak_growth() as growth:
            shardinit.materialize(model, checkpoint=folder)
        assert model.weight.to_local()[[0, -1], 0].tolist() == [2**15, 2**16 - 1]
    return growth.bytes


def test_a_rank_takes_its_shard_and_at_most_64_mib(tmp_path):
    table = torch.arange(2.0**16)[:, None].expand(-1, 1024).contiguous()
    save_file({"weight": table}, tmp_path / "model.safetensors")
    assert run_alone(growth_as_one_of_two_ranks, tmp_path) <= (128 + 64) * MiB
    (tmp_path / "model.safetensors").unlink()
