"""Every way of computing the sum, against the definition."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from shardinit.kernels.hashing import memory_sum, native_sum, signed, torch_sum, window_sum
from shardinit.kernels.library import supported_paths
from shardinit.stream import Window
from tests.checks import reference

WORDS = [torch.uint8, torch.int16, torch.int32, torch.int64]


def random_words(shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    return torch.randint(256, (size,), dtype=torch.uint8).view(dtype).view(shape)


def all_sums(words, window):
    sums = {native_sum(words, window.start, window.steps, path) for path in supported_paths()}
    return sums | {torch_sum(words, window.start, window.steps)}


@st.composite
def placed_words(draw):
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    if shape:
        shape[draw(st.integers(0, len(shape) - 1))] *= draw(st.sampled_from([1, 29]))
    order = draw(st.permutations(range(len(shape))))
    gaps = [draw(st.integers(1, 2)) for _ in shape]
    base = random_words(
        [n * gap for n, gap in zip(shape, gaps, strict=True)], draw(st.sampled_from(WORDS))
    )
    words = base[tuple(slice(None, None, gap) for gap in gaps)].permute(order)
    margins = st.sampled_from([0, 0, 3, 2**19])
    offsets = [draw(margins) for _ in shape]
    global_shape = [at + n + draw(margins) for at, n in zip(offsets, words.shape, strict=True)]
    return words, Window(global_shape, offsets)


@given(placed_words())
def test_every_backend_follows_the_definition(placed):
    words, window = placed
    total, mask = 0, 2 ** (8 * words.dtype.itemsize) - 1
    positions = itertools.product(*map(range, words.shape))
    for position, word in zip(positions, words.flatten().tolist(), strict=True):
        index = 0
        for local, offset, size in zip(position, window.offsets, window.global_shape, strict=True):
            index = index * size + offset + local
        total += reference.word_hash(index, word & mask)
    assert all_sums(words, window) == {signed(total)}


@pytest.mark.parametrize("shape", [(600_011,), (3, 200_003), (20_011, 30), (7, 5, 20_001)])
@pytest.mark.parametrize("threads", [1, 3])
def test_blocks_threads_and_windows_add_up(shape, threads):
    words = random_words(shape, torch.int16)
    whole = Window(shape, [0] * len(shape))
    expected = torch_sum(words, 0, whole.steps)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        sums = {native_sum(words, 0, whole.steps, path) for path in supported_paths()}
        rest = Window(shape, [*[0] * (len(shape) - 1), 11])
        sums.add(signed(window_sum(words[..., :11], whole) + window_sum(words[..., 11:], rest)))
    finally:
        torch.set_num_threads(before)
    assert sums == {expected}


def test_unaligned_memory_is_read():
    data = bytearray(range(201))
    words = torch.frombuffer(data, dtype=torch.int64, offset=1)
    assert all_sums(words, Window([25], [0])) == {signed(reference.tensor_sum(data[1:], 8))}


def test_without_the_native_kernel_memory_may_end_inside_an_element(monkeypatch):
    memory = memoryview(bytearray(range(15)))  # three elements, and the start of another tensor
    expected = memory_sum(memory, 4, (3,), (1,), 5, (1,))
    monkeypatch.setenv("SHARDINIT_BACKEND", "reference")
    assert signed(memory_sum(memory, 4, (3,), (1,), 5, (1,))) == expected


def test_the_reference_backend_gives_the_same_sum(monkeypatch):
    tensor = torch.randn(50, 9, dtype=torch.complex128)
    expected = window_sum(tensor)
    monkeypatch.setenv("SHARDINIT_BACKEND", "reference")
    assert window_sum(tensor) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", WORDS, ids=str)
def test_a_gpu_gives_the_same_sum(dtype):
    words = random_words((1000, 301), dtype)
    assert window_sum(words.cuda().t()) == window_sum(words.t())


@pytest.mark.gpu
def test_a_gpu_takes_few_launches():
    table, calls = torch.arange(2**24, dtype=torch.int32), []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op)
            return op(*args, **(kwargs or {}))

    expected, on_gpu = window_sum(table), table.cuda()
    with Counting():
        assert window_sum(on_gpu) == expected
    assert len(calls) < 150
