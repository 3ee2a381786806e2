"""`load` gives what `load_state_dict` gives in one process, and so does any code after it."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardinit
from shardinit import CheckpointError
from shardinit.recording import converted
from shardinit.sources import computed
from tests.support.bits import model_bytes, same_bits
from tests.support.models import Net
from tests.support.ranks import run_ranks


def counted(key, values, reads):
    def serve(read, reader):
        reads[key] = reads.get(key, 0) + read.out.numel()
        read.out.copy_(values[read.window.slices])

    return computed(key, tuple(values.shape), values.dtype, serve)


def window_of(function, tensors, index):
    """`function(**tensors)[index]` by replay, and how many elements of each tensor that read."""
    reads = {}
    saved = [counted(key, values, reads) for key, values in tensors.items()]
    (result,) = converted(saved, lambda given: {"result": function(**given)})
    shape = torch.empty(result.shape, device="meta")[index].shape
    out = torch.empty(shape[::-1], dtype=result.dtype).permute(list(range(len(shape)))[::-1])
    result.read_(out, tuple(part.start or 0 for part in index) + (0,) * (len(shape) - len(index)))
    return out, reads


def draw_op(draw, shape):
    rank, factors, left = len(shape), [], math.prod(shape)
    for _ in range(draw(st.integers(0, 3))):
        factors.append(draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
        left //= factors[-1]
    new_dim = draw(st.integers(-rank - 1, rank))
    ops = [
        lambda x: x.reshape(*factors, left),
        lambda x: x.unsqueeze(new_dim),
        lambda x: x.expand(2, *shape),
        lambda x: torch.stack([x, x * 2], new_dim),
        lambda x: x.double(),
    ]
    if rank:
        dim, order = draw(st.integers(-rank, rank - 1)), draw(st.permutations(range(rank)))
        index, step = draw(st.integers(-shape[dim], shape[dim] - 1)), draw(st.integers(1, 3))
        ops += [
            lambda x: x.permute(order),
            lambda x: x.select(dim, index),
            lambda x: x.sum(dim, keepdim=step > 1),
            lambda x: x.amax(dim),
            lambda x: x.movedim(dim, 0)[index::step].movedim(0, dim),
            lambda x: torch.cat(x.split([1, shape[dim] - 1], dim)[::-1], dim),
        ]
    return draw(st.sampled_from(ops))


@settings(max_examples=300)
@given(st.data(), st.lists(st.integers(1, 6), max_size=3))
def test_any_window_of_any_chain_of_ops_on_a_saved_tensor(data, shape):
    values = expected = torch.arange(math.prod(shape)).view(shape)
    ops = []
    for _ in range(data.draw(st.integers(1, 5))):
        ops.append(draw_op(data.draw, expected.shape))
        expected = ops[-1](expected)

    def chain(x):
        for op in ops:
            x = op(x)
        return x

    starts = [data.draw(st.integers(0, size - 1)) for size in expected.shape]
    pairs = zip(starts, expected.shape, strict=True)
    index = tuple(slice(start, data.draw(st.integers(start + 1, size))) for start, size in pairs)
    assert same_bits(window_of(chain, {"x": values}, index)[0], expected[index])


def test_a_window_of_fused_experts_reads_only_those_experts():
    tensors = {f"{kind}{n}": torch.randn(6, 4) for kind in "gu" for n in range(8)}

    def fuse(**t):
        return torch.cat([torch.stack([t[f"{kind}{n}"] for n in range(8)]) for kind in "gu"], 1)

    out, reads = window_of(fuse, tensors, index := (slice(5, 7), slice(4, 7)))
    assert same_bits(out, fuse(**tensors)[index])
    assert reads == {"g5": 8, "g6": 8, "u5": 4, "u6": 4}


@pytest.mark.parametrize(
    "function",
    [
        lambda w, a, b: (w * 2).bfloat16(),
        lambda w, a, b: w.view(16, 2, 128, 256).transpose(1, 2).reshape(4096, 256),
        lambda w, a, b: w + b @ a,
        lambda w, a, b: (w + torch.zeros(4096, 4) @ torch.ones(4, 256)).norm(dim=1) * 3,
        lambda w, a, b: w / w.abs().amax(1, keepdim=True),
    ],
    ids=["elementwise", "interleaved", "merged adapter", "row norms", "row scales"],
)
def test_a_few_rows_read_a_few_rows_and_have_the_bits_of_the_whole(function):
    tensors = {"w": torch.randn(4096, 256), "a": torch.randn(4, 256), "b": torch.randn(4096, 4)}
    whole, _ = window_of(function, tensors, ())
    part, reads = window_of(function, tensors, (slice(1000, 1100),))
    torch.testing.assert_close(whole, function(**tensors))
    assert same_bits(part, whole[1000:1100])
    assert reads["w"] < tensors["w"].numel() / 6


@pytest.fixture
def path(tmp_path):
    save_file(Net().state_dict(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def eager_load(model, path):
    model.load_state_dict(load_file(path))
    return model


def edited(load, path):
    model = load(Net(), path)
    model.teacher = copy.deepcopy(model.layers[1]).requires_grad_(False)
    model.experts = nn.Parameter(torch.stack([layer.weight.detach() for layer in model.layers] * 2))
    with torch.no_grad():
        model.head.weight.lerp_(model.embed.weight, 0.5)
        model.head.weight[0] = model.embed.weight.max().item()
        model.embed.weight[:6] = torch.linalg.svd(model.layers[0].weight).S
    model.layers = model.layers[1:]
    return model


def _orders(path):
    inside = shardinit.shard(shardinit.defer(edited, shardinit.load, path))
    before = shardinit.shard(shardinit.load(shardinit.defer(Net), path))
    after = shardinit.load(shardinit.shard(shardinit.defer(Net)), path)
    for model in (inside, before, after):
        shardinit.materialize(model)
    after(torch.tensor([dist.get_rank()])).sum().backward()
    return [model_bytes(model) for model in (inside, before, after)]


def test_on_ranks_inside_defer_and_before_and_after_sharding(path):
    plain = model_bytes(eager_load(Net(), path))
    assert (
        run_ranks(3, _orders, path) == [[model_bytes(edited(eager_load, path)), plain, plain]] * 3
    )


def test_on_wrapped_submodules_and_several_times(path, tmp_path):
    save_file({"weight": torch.ones(11, 6)}, tmp_path / "head.safetensors")
    model = shardinit.defer(lambda: nn.ModuleDict({"net": Net(), "new": nn.Linear(2, 2)}))
    net = model["net"]
    net.layers[0] = checkpoint_wrapper(net.layers[0])
    shardinit.load(net, path)
    shardinit.load(net.head, tmp_path / "head.safetensors")
    report = shardinit.materialize(model, seed=0)
    assert report.initialized == ("new.weight", "new.bias", "net.steps")
    assert report["net.head.weight"].description == "loaded from weight"
    assert same_bits(net.layers[0].weight, load_file(path)["layers.0.weight"])
    assert net.head.weight.eq(1).all()


def test_a_load_that_fails_changes_nothing(path):
    model, fresh = shardinit.defer(Net, 3), shardinit.defer(Net, 3)
    with pytest.raises(CheckpointError, match=r"layers\.2\.weight"):
        shardinit.load(model, path)
    for each in (model, fresh):
        shardinit.materialize(each, seed=0)
    assert model_bytes(model) == model_bytes(fresh)


class Scaled(nn.Linear):
    gain = torch.ones(())

    def get_extra_state(self):
        return self.gain

    def set_extra_state(self, state):
        self.gain = state * 2


def hooked(norm=nn.utils.parametrizations.weight_norm):
    def transpose(module, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].t()

    model = nn.Sequential(norm(nn.Conv1d(4, 6, 3)), Scaled(4, 4))
    model[1].register_load_state_dict_pre_hook(transpose)
    return model


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("late", [False, True], ids=["load", "checkpoint="])
def test_hooks_and_extra_state_are_honoured(tmp_path, late):
    save_file(hooked(nn.utils.weight_norm).state_dict(), path := tmp_path / "old.safetensors")
    model = shardinit.defer(hooked)
    if not late:
        shardinit.load(model, path)
    assert not shardinit.materialize(model, checkpoint=path if late else None).unused
    assert model_bytes(model) == model_bytes(eager_load(hooked(), path))
    assert model[1].gain == 2


def add_norms(model):
    model.norms = nn.Parameter(model.head.weight.detach().norm(dim=1))
    return model


def add_teacher(model):
    model.teacher = copy.deepcopy(model.head)
    return model


def drop_first_layer(model):
    model.layers = model.layers[1:]
    return model


def swap_layers(model):
    model.layers[0], model.layers[1] = model.layers[1], model.layers[0]
    return model


@pytest.mark.parametrize(
    ("edit", "at_once"),
    [(edit, at_once) for edit in (add_norms, add_teacher, drop_first_layer) for at_once in (0, 1)]
    + [(swap_layers, 0), (lambda model: add_norms(model).bfloat16(), 1)],
)
def test_a_late_checkpoint_is_refused_after_an_edit_and_its_advice_works(path, edit, at_once):
    model = (
        shardinit.defer(lambda: edit(Net()))
        if at_once
        else shardinit.defer(edit, shardinit.defer(Net))
    )
    with pytest.raises(CheckpointError, match=r"shardinit\.load"):
        shardinit.materialize(model, seed=0, checkpoint=path, allow_missing=["norms", "teacher"])
    model = shardinit.defer(edit, shardinit.load(shardinit.defer(Net), path))
    shardinit.materialize(model)
    torch.testing.assert_close(model.state_dict(), edit(eager_load(Net(), path)).state_dict())


def test_a_checkpoint_of_the_edited_model_loads_late(tmp_path):
    source = drop_first_layer(Net(3))
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    model = drop_first_layer(shardinit.defer(Net, 3))
    shardinit.materialize(model, checkpoint=tmp_path)
    assert model_bytes(model) == model_bytes(source)


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([first := nn.Linear(4, 4), copy.deepcopy(first)])


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)


@pytest.mark.parametrize("build", [Twins, encoder])
def test_missing_copies_keep_their_fresh_values(tmp_path, build):
    saved = {key: value for key, value in build().state_dict().items() if "layers.0" in key}
    save_file(saved, tmp_path / "model.safetensors")
    model, fresh = shardinit.defer(build), shardinit.defer(build)
    if build is Twins:  # a copy of a loaded layer may be meant to get its values
        with pytest.raises(CheckpointError, match="load on the whole model"):
            shardinit.materialize(model, seed=0, checkpoint=tmp_path, allow_missing="layers.1")
        shardinit.materialize(shardinit.load(model, tmp_path, allow_missing="layers.1"), seed=0)
    else:
        shardinit.materialize(model, seed=0, checkpoint=tmp_path, allow_missing="layers.1")
    shardinit.materialize(fresh, seed=0)
    assert model_bytes(model.layers[1]) == model_bytes(fresh.layers[1])


def test_weights_that_an_adapter_has_moved_are_not_offered_as_missing(path):
    def adapted():
        model = Net()
        model.head = nn.ModuleDict({"base_layer": model.head, "lora": nn.Linear(2, 2)})
        return model

    with pytest.raises(CheckpointError, match=r"has head\.weight for head\.base_layer") as caught:
        shardinit.materialize(shardinit.defer(adapted), checkpoint=path, allow_missing="{**}.lora")
    assert "allow_missing" not in str(caught.value)
