"""The Triton kernel on a real GPU. These run wherever torch finds one."""

import os

import pytest
import torch
from hypothesis import given, settings

import shardinit
from shardinit import Key, Window, init
from shardinit.kernels import gpu
from shardinit.kernels.backends import kernel_for
from tests.kernels.cases import DRAWS, around_extreme_words, cases, first_difference
from tests.support.gpus import run_gpu_alone

pytestmark = pytest.mark.gpu

KEY = Key(0, "weight")


def check(case):
    assert first_difference(case.filled(gpu.fill_, "cuda"), case.expected()) is None


def on_the_cpu(like, window=None):
    return init.normal_(torch.empty_like(like, device="cpu"), key=KEY, window=window)


def test_triton_is_the_default_on_every_device():
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        assert kernel_for(device) is gpu.fill_
        out = init.normal_(torch.empty(1000, 1001, device=device), key=KEY)
        assert torch.equal(out.cpu(), on_the_cpu(out))


@settings(max_examples=400)
@given(cases())
def test_any_job_gives_the_definitions_bits(case):
    check(case)


def test_every_draw_agrees_at_the_extreme_words():
    for draw in DRAWS:
        check(around_extreme_words(*draw))


def test_a_tensor_may_have_over_2_to_the_31_elements():
    size = 2**31 + 2**20
    if torch.cuda.mem_get_info()[0] < 2.2 * size:
        pytest.skip("needs 4.4 GiB on the GPU")
    out = init.normal_(torch.zeros(size, dtype=torch.bfloat16, device="cuda"), key=KEY)
    for first in (0, 2**31 - 5000, size - 10_000):
        part = out[first : first + 10_000]
        assert torch.equal(part.cpu(), on_the_cpu(part, Window([size], [first])))


def test_after_warmup_a_draw_neither_waits_nor_allocates():
    shardinit.warmup("cuda")
    out = torch.empty(300, 500, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_sync_debug_mode("error")
    try:
        init.trunc_normal_(out.t(), a=5, b=6, key=KEY)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_a_cuda_graph_captures_a_draw():
    shardinit.warmup("cuda")
    out, graph = torch.empty(10_000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        init.normal_(out, key=KEY)
    out.zero_()
    graph.replay()
    assert torch.equal(out.cpu(), on_the_cpu(out))


def _capture_with_no_warmup():
    out = torch.empty(100, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(shardinit.Error) as caught:
        init.normal_(out, key=KEY)
    return str(caught.value)


def test_a_first_draw_in_a_capture_points_to_warmup():
    assert "shardinit.warmup" in run_gpu_alone(_capture_with_no_warmup)


def _staged_equals_cpu():
    os.environ["SHARDINIT_BACKEND"] = "native"
    out = init.normal_(torch.empty(3000, 1001, device="cuda").t(), key=KEY)
    return torch.equal(out.cpu(), on_the_cpu(out))


def test_staging_gives_the_same_bits():
    assert run_gpu_alone(_staged_equals_cpu)
