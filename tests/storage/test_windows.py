"""Any window of any layout, and how its reads are made."""

import itertools
import os
import threading
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import shardinit
from shardinit import CheckpointError
from shardinit.formats import open_checkpoint
from shardinit.storage import reads, workers
from shardinit.storage.files import LocalFile
from shardinit.storage.stored import Stored, span
from tests.support.bits import same_bits
from tests.support.ranks import fake_rank

VALUES = torch.arange(2**16, dtype=torch.float32)


@pytest.fixture(scope="module")
def values_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("raw") / "values").write_bytes(
        b"odd" + VALUES.numpy().tobytes()
    )
    return path


@settings(max_examples=150, deadline=None)
@given(st.data())
def test_a_window_is_the_slice_whatever_the_strides_and_limits(values_file, data):
    shape = data.draw(st.lists(st.integers(1, 7), max_size=4))
    strides = [data.draw(st.sampled_from([0, 1, 2, 7, 49, 343, 2000])) for _ in shape]
    if data.draw(st.booleans()):
        strides = torch.empty(shape).stride()
    assert span(shape, strides) <= len(VALUES)
    offsets = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    sizes = [data.draw(st.integers(1, n - at)) for n, at in zip(shape, offsets, strict=True)]
    order = data.draw(st.permutations(range(len(shape))))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64]))
    file = LocalFile(values_file)
    file.page = data.draw(st.sampled_from([4, 32, 4096]))
    file.max_read = data.draw(st.sampled_from([64, 512, 2**20]))

    out = torch.empty_permuted(sizes, order, dtype=dtype).fill_(-1)
    reads.in_files("x", shape, VALUES.dtype, Stored(file, 3, strides, VALUES.dtype), b"").read_(
        out, offsets
    )
    index = tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
    assert torch.equal(out, VALUES.as_strided(shape, strides)[index].to(dtype))


@pytest.fixture
def requests(monkeypatch):
    """The offset and the length of each read."""
    made, preadv = [], os.preadv

    def noting(descriptor, buffers, offset):
        made.append((offset, len(buffers[0])))
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", noting)
    return made


def layers(count=40, width=8):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def test_a_rank_asks_for_its_own_bytes_in_the_order_of_the_file(tmp_path, requests, monkeypatch):
    monkeypatch.setattr(workers, "STREAMS", 1)
    save_file(layers(12).state_dict(), tmp_path / "model.safetensors")  # sorted as text: 1, 10, 2
    with fake_rank(1, 4):
        model = shardinit.load(shardinit.shard(shardinit.defer(layers, 12)), tmp_path)
        requests.clear()
        shard = shardinit.materialize(model).local_bytes
    assert sum(length for _, length in requests) == shard
    assert requests == sorted(requests)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs posix_fadvise")
def test_what_a_computed_tensor_reads_is_announced_first(tmp_path, requests, monkeypatch):
    save_file(state := layers(1, 1024).state_dict(), tmp_path / "model.safetensors")

    def scaled():
        layer = shardinit.load(layers(1, 1024), tmp_path)[0]
        return nn.ParameterList([layer.weight.detach() * layer.bias.detach()])

    announced = []
    with fake_rank(1, 2):
        model = shardinit.shard(shardinit.defer(scaled))
        requests.clear()
        monkeypatch.setattr(
            os, "posix_fadvise", lambda _, at, count, __: requests or announced.append((at, count))
        )
        shardinit.materialize(model)
    assert torch.equal(model[0].to_local(), (state["0.weight"] * state["0.bias"])[512:])
    assert len(requests) > 1  # so that announcing them together gains something
    wanted, told = (
        {byte for at, count in ranges for byte in range(at, at + count, 4)}
        for ranges in (requests, announced)
    )
    assert wanted == told


def test_two_casts_round_twice(tmp_path):
    save_file(state := layers(1).state_dict(), tmp_path / "model.safetensors")
    model = shardinit.defer(lambda: shardinit.load(layers(1), tmp_path).bfloat16().float())
    shardinit.materialize(model)
    assert same_bits(model[0].weight.detach(), state["0.weight"].bfloat16().float())


def test_columns_far_apart_are_read_without_the_rest(tmp_path, requests):
    save_file({"wide": (wide := torch.randn(100, 4096))}, tmp_path / "model.safetensors")
    saved = open_checkpoint(tmp_path).tensors["wide"]
    requests.clear()
    saved.read_(out := torch.empty(100, 512), (0, 1024))
    assert torch.equal(out, wide[:, 1024:1536])
    assert sum(length for _, length in requests) == out.nbytes
    assert out.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as saved", "cast"])
def test_reads_of_different_tensors_wait_together(tmp_path, monkeypatch, dtype):
    save_file(state := layers().state_dict(), tmp_path / "model.safetensors")
    model = shardinit.load(shardinit.defer(lambda: layers().to(dtype)), tmp_path)
    number, waiting, enough, preadv = itertools.count(), [], threading.Event(), os.preadv

    def held_until_16_wait(*arguments):
        if next(number) == 0:
            time.sleep(0.01)  # this shows that the storage is slow
        else:
            waiting.append(None)
            if len(waiting) >= 16:
                enough.set()
            assert enough.wait(60)
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", held_until_16_wait)
    shardinit.materialize(model)
    assert all(same_bits(value, state[key].to(dtype)) for key, value in model.state_dict().items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as saved", "cast"])
def test_a_failed_read_leaves_no_thread_and_no_change(tmp_path, monkeypatch, dtype):
    save_file(state := layers().state_dict(), tmp_path / "model.safetensors")
    model = shardinit.load(shardinit.defer(lambda: layers().to(dtype)), tmp_path)
    left, preadv = iter(range(50)), os.preadv

    def failing(*arguments):
        if next(left, None) is None:
            raise OSError(5, "Input/output error")
        return preadv(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        with pytest.raises(CheckpointError, match=r"model\.safetensors: Input/output error"):
            shardinit.materialize(model)
    assert not [thread for thread in threading.enumerate() if "shardinit-read" in thread.name]
    shardinit.materialize(model)
    assert same_bits(model[39].bias.detach(), state["39.bias"].to(dtype))


def test_short_reads_are_continued(tmp_path, monkeypatch):
    save_file({"x": VALUES[:100]}, tmp_path / "model.safetensors")
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, into, at: preadv(fd, [into[0][:7]], at))
    assert torch.equal(open_checkpoint(tmp_path).tensors["x"].read(), VALUES[:100])


def test_the_bar_counts_each_byte_once_and_shows_a_rate(tmp_path, capsys):
    save_file(layers(1, 64).state_dict(), tmp_path / "model.safetensors")
    model = shardinit.defer(layers, 2, 64)
    shardinit.materialize(model, checkpoint=tmp_path, allow_missing="1", seed=0, progress=True)
    last = capsys.readouterr().err.rpartition("\r")[2]
    assert "32.5k/32.5k" in last
    assert "B/s" in last


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as saved", "cast"])
def test_a_gpu_is_filled_through_a_bounded_ring_of_pinned_buffers(tmp_path, monkeypatch, dtype):
    def build():
        model = layers(100)
        model.large = nn.Parameter(torch.randn(700, 1024))
        model.turned = nn.Parameter(torch.randn(300, 1024).t())
        return model

    state = {key: value.contiguous() for key, value in build().state_dict().items()}
    save_file(state, tmp_path / "model.safetensors")
    sent, to = [], torch.Tensor.to

    def noting(tensor, *arguments, **options):
        result = to(tensor, *arguments, **options)
        if result.is_cuda and not tensor.is_cuda:
            sent.append((tensor.is_pinned() and options.get("non_blocking"), tensor))
        return result

    model = shardinit.defer(lambda: build().to(dtype))
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "to", noting)
        shardinit.materialize(model, checkpoint=tmp_path, device="cuda")
    assert all(is_async for is_async, _ in sent)
    assert sum(t.nbytes for _, t in sent) == sum(t.nbytes for t in state.values())  # not yet cast
    assert len({tensor.data_ptr() for _, tensor in sent}) <= 40
    for key, value in model.state_dict().items():
        assert value.is_cuda
        assert same_bits(value.cpu(), state[key].to(dtype)), key


@pytest.mark.gpu
def test_a_buffer_is_not_reused_while_a_busy_gpu_has_yet_to_copy_it(tmp_path):
    save_file(state := layers(200).state_dict(), tmp_path / "model.safetensors")
    model = shardinit.load(shardinit.defer(layers, 200), tmp_path)
    with torch.cuda.stream(torch.cuda.Stream()):
        busy = torch.ones(2**24, device="cuda")
        for _ in range(100):
            busy.mul_(1)
        shardinit.materialize(model, device="cuda")
        assert all(same_bits(value.cpu(), state[key]) for key, value in model.state_dict().items())
