"""The custom op: what torch's machinery sees of a draw, and what it refuses."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from shardinit import Key, Window, init
from shardinit.kernels import DRAW_OP, allocate, decode_draw, draw_
from shardinit.kernels.arguments import check_draw
from shardinit.stream import Normal, TruncNormal
from tests.kernels.cases import cases, first_difference

KEY = Key(0, "weight")
NORMAL = Normal(0, 1)


def normal(*shape):
    return init.normal_(torch.empty(shape), key=KEY)


@given(cases(most_elements=500))
def test_the_op_gives_the_definitions_bits(case):
    def through_the_op(out, job):
        draw_(out, case.distribution, job.key, job.start, job.steps, job.row_starts)

    assert first_difference(case.filled(through_the_op), case.expected()) is None


@given(st.lists(st.integers(0, 7), max_size=4), st.data())
def test_a_window_is_its_part_of_the_whole(shape, data):
    ends = [sorted(data.draw(st.integers(0, size)) for _ in "ab") for size in shape]
    expected = normal(*shape)[tuple(slice(*end) for end in ends)]
    window = Window(shape, [first for first, _ in ends])
    assert torch.equal(init.normal_(torch.empty(expected.shape), key=KEY, window=window), expected)


def test_a_dispatch_mode_sees_one_op_and_its_arguments():
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((op, decode_draw(args, kwargs)))
            return op(*args, **(kwargs or {}))

    out, arguments = torch.empty(2, 3), (TruncNormal(0, 1, -2, 2), 2**64 - 5, 7, (10, 1), None)
    with Spy():
        draw_(out, *arguments)
    assert seen == [(DRAW_OP, arguments)]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_autograd_notices_a_draw(device):
    weight = torch.ones(3, requires_grad=True, device=device)
    loss = (weight * weight).sum()
    draw_(weight, NORMAL, 0, 0, [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_draw_works_in_inference_mode():
    with torch.inference_mode():
        inside = normal(9)
    assert torch.equal(inside, normal(9))


@pytest.mark.parametrize("row_starts", [None, torch.tensor([40, 0, 2**35])])
def test_the_op_passes_opcheck(row_starts):
    arguments = torch.zeros(3, 5), "Normal", [0.0, 1.0], -5, 2, [5, 1], row_starts
    assert set(torch.library.opcheck(DRAW_OP, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_a_compiled_graph_holds_the_draw(backend, monkeypatch):
    monkeypatch.setenv("SHARDINIT_BACKEND", backend)
    key = KEY.value

    def noisy(x):
        noise = torch.empty_like(x)
        draw_(noise, NORMAL, key, 0, [x.shape[1], 1])
        return x + noise

    compiled = torch.compile(noisy, backend="aot_eager", fullgraph=True)
    for shape in [(3, 4), (5, 6)]:
        assert torch.equal(compiled(torch.zeros(shape)), normal(*shape))


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("backend", ["native", "reference"])
def test_an_initialiser_works_inside_a_compiled_function(backend, monkeypatch):
    monkeypatch.setenv("SHARDINIT_BACKEND", backend)

    def noisy(x, std, key):
        return init.trunc_normal_(x + 1, 0, std, 1, 2, key=key) * 2

    compiled = torch.compile(noisy, backend="aot_eager")
    for seed, std in enumerate([1.0, 0.3]):
        arguments = torch.zeros(3, 4), std, Key(seed, "noise")
        assert torch.equal(compiled(*arguments), noisy(*arguments))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: init.normal_(x, std=-1), ValueError, "std"),
        (lambda x: init.normal_(x, std=float("inf")), ValueError, "std"),
        (lambda x: init.trunc_normal_(x, std=float("nan")), ValueError, "std"),
        (lambda x: init.trunc_normal_(x, a=1, b=0), ValueError, "a must be at most b"),
        (lambda x: init.uniform_(x, 1, 0), ValueError, "a must be at most b"),
        (lambda x: init.normal_(x.view(torch.int32)), TypeError, "tensor has dtype int32"),
        (lambda x: init.bits_(x, key=KEY), TypeError, "tensor must have dtype int32"),
        (lambda x: init.normal_(x, window=Window((4, 4), (0, 1))), ValueError, "window"),
        (lambda x: init.normal_(x[0].expand(4, 4)), ValueError, "overlap"),
        (lambda x: init.normal_(x.view(-1).unfold(0, 4, 2)), ValueError, "overlap"),
        (lambda x: init.normal_(x.view(torch.cfloat).conj().imag), ValueError, "negated view"),
        (lambda x: check_draw(x.to_sparse(), NORMAL), TypeError, "must be dense"),
        (lambda x: draw_(x, NORMAL, None, 0, [4, 1]), ValueError, "needs a key"),
        (lambda x: draw_(x, NORMAL, 2**64, 0, [4, 1]), ValueError, "key must lie in"),
        (lambda x: draw_(x, NORMAL, 0, 0, [1]), ValueError, "steps needs an entry"),
        (lambda x: draw_(x, NORMAL, 0, 99, [-4, 1]), ValueError, "steps must not be negative"),
        (lambda x: draw_(x, NORMAL, 0, 2**63 - 15, [4, 1]), ValueError, "start and steps"),
        (lambda x: draw_(x, NORMAL, 0, 0, [0, 1], torch.arange(3)), ValueError, "row_starts"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(call, error, message):
    tensor = torch.ones(4, 4)
    with pytest.raises(error, match=message):
        call(tensor)
    assert torch.equal(tensor, torch.ones(4, 4))


def test_a_tensor_whose_storage_was_freed_is_refused():
    tensor = torch.empty(100)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was resized to 0"):
        draw_(tensor, NORMAL, 0, 0, [1])


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 7)), min_size=1, max_size=3))
def test_exactly_the_tensors_that_overlap_are_refused(dims):
    shape, strides = zip(*dims, strict=True)
    tensor = torch.arange(99.0).as_strided(shape, strides)
    if len(tensor.unique()) < tensor.numel():
        with pytest.raises(ValueError, match="overlap"):
            init.normal_(tensor, key=KEY)
    else:
        assert torch.equal(init.normal_(tensor, key=KEY), normal(*shape))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 0, 3), (5, 3), (2048, 1024)], ids=str)
def test_allocate_gives_what_torch_empty_does(shape, deterministic):
    like = torch.empty(shape)
    torch.use_deterministic_algorithms(deterministic)
    try:
        tensor = allocate(shape, torch.float32, "cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    assert (tensor.shape, tensor.stride(), tensor._version) == (like.shape, like.stride(), 0)
    assert tensor.untyped_storage().nbytes() == like.nbytes
    assert np.isfinite(init.normal_(tensor, key=KEY).numpy()).all()
