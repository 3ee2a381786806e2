"""Reductions and gathers of saved tensors hold no whole tensor, and read little and seldom."""

import math
from collections import Counter

import pytest
import torch
from torch.nn.functional import embedding

import shardinit
from shardinit.layout import chunks
from shardinit.recipe import lazy_replay
from shardinit.recording import converted
from shardinit.sources import Read, Reader, computed
from tests.support.bits import same_bits

SHAPE = (1100, 1000)  # two blocks and a part of a third


def own(seed=0):
    return torch.Generator().manual_seed(seed)


X, Y = (torch.randn(SHAPE, generator=own(seed)) + 0.25 for seed in (1, 2))
ROWS = torch.randint(SHAPE[0], (700,), generator=own())
COLUMNS = torch.randint(-SHAPE[1], SHAPE[1], (5, 9), generator=own())


def recorded(function, max_scratch_bytes=2**16, **values):
    """The lazy results of `function`, and a count of the elements that are read of each input."""
    counts = Counter()

    def serve(read, reader):
        counts[read.tensor.key] += read.out.numel()
        read.out.copy_(values[read.tensor.key][read.window.slices])

    inputs = [computed(key, tuple(t.shape), t.dtype, serve) for key, t in values.items()]
    results = converted(inputs, lambda tensors: dict(enumerate_names(function(**tensors))))
    recipes = [result.location.recipe for result in results]
    return [lazy_replay("result", recipe, None, max_scratch_bytes) for recipe in recipes], counts


def enumerate_names(results):
    return ((str(n), t) for n, t in enumerate(results if type(results) is list else [results]))


def in_windows(tensor, numel):
    out = torch.empty(tensor.shape, dtype=tensor.dtype)
    with Reader() as reader:
        for chunk in chunks(tensor.shape, numel):
            reader.read_many([Read(tensor, out[chunk.slices], chunk.offsets)])
    return out


def reductions(x, y):
    tall = x.view(-1, 10)
    return [
        *(x.norm(p) for p in (2, 1, 3, 0, math.inf, -math.inf)),
        torch.linalg.norm(x.t()),
        torch.dot(x.flatten(), y.flatten()),
        (x * y).sum(),
        (x > 0).sum(),
        x.count_nonzero(),
        x.mean((0, 1), keepdim=True),
        x.std(),
        x.var(correction=0),
        x.max(),
        x.amin(),
        (x > 4).any(),
        (x > -4).all(),
        (x.abs() + 2).byte().any(),
        (x.abs() + 2).byte().all(),
        tall.mean(0),
        tall.std(0),
        tall.t().norm(dim=1, keepdim=True),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reductions_are_as_near_to_the_truth_as_their_dtype_allows(dtype):
    x, y = X.to(dtype), Y.to(dtype)
    results, _ = recorded(reductions, x=x, y=y)
    for result, truth in zip(results, reductions(x.double(), y.double()), strict=True):
        truth = truth.to(dtype) if truth.is_floating_point() else truth
        torch.testing.assert_close(result.read(), truth, rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("max_scratch_bytes", [2**16, 2**30])
def test_a_rank_statistic_is_exact(dtype, max_scratch_bytes):
    x = X[:600].to(dtype).flatten().clone()
    x[:3] = torch.tensor([-math.nan, math.inf, -math.inf])
    ranks = [1, 1000, 500_000, len(x) - 1, len(x)]
    results, counts = recorded(
        lambda x: [x.kthvalue(k).values for k in ranks], max_scratch_bytes, x=x
    )
    got = torch.stack([result.read() for result in results])
    want = x.sort().values[[k - 1 for k in ranks]]
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    passes = dtype.itemsize // 2 if max_scratch_bytes < x.nbytes else 1
    assert counts["x"] == len(ranks) * passes * len(x)


def test_a_norm_is_computed_once_for_a_branch_and_all_windows_of_all_tensors():
    def scaled(x, y):
        norm = x.norm()
        assert norm > 1
        return [y / norm, y * norm]

    results, counts = recorded(scaled, x=X, y=Y)
    windows = [in_windows(result, 77_777) for result in results]
    assert counts == {"x": X.numel(), "y": 2 * Y.numel()}
    again, _ = recorded(scaled, x=X, y=Y)
    assert all(map(same_bits, windows, [result.read() for result in again]))


def test_a_whole_step_runs_once_for_all_windows():
    (result,), counts = recorded(lambda x: x.cumsum(0) * 2, 2**30, x=X)
    assert same_bits(in_windows(result, 100_000), X.cumsum(0) * 2)
    assert counts["x"] == X.numel()


def test_norms_and_gathers_of_drawn_values_keep_torchs_bits():
    def build():
        layer = torch.nn.Linear(*SHAPE, bias=False)
        layer.register_buffer("norm", layer.weight.detach().norm())
        layer.register_buffer("columns", layer.weight.detach()[:, ROWS])
        return layer

    layer = shardinit.defer(build)
    shardinit.materialize(layer, seed=0)
    assert same_bits(layer.norm, layer.weight.norm())
    assert same_bits(layer.columns, layer.weight[:, ROWS])


def gathers(x):
    codes = (x > 0).int() + 2 * (x > 1).int()
    return [
        x[ROWS],
        x[:, COLUMNS],
        x.t()[COLUMNS],
        (x * 2).index_select(0, ROWS.int())[:, 3:500],
        x.view(11, 100, 1000).index_select(-2, ROWS % 100)[:2],
        embedding(ROWS.view(7, 100), x),
        x.flatten()[ROWS * 999],
        x[X[:, 0] > 1],
        torch.tensor([0.5, -1.0, 3.0, 6.0])[codes],
    ]


def test_gathers_and_lookups_equal_torchs_in_any_window():
    results, _ = recorded(gathers, x=X)
    for result, want in zip(results, gathers(X), strict=True):
        assert same_bits(result.read(), want)
        assert same_bits(in_windows(result, want.numel() // 3), want)


def test_a_window_of_a_gather_reads_only_its_rows():
    (result,), counts = recorded(lambda x: x.view(-1, 2200)[ROWS % 500], x=X)
    result.read_(out := torch.empty(3, 2200), (10, 0))
    assert same_bits(out, X.view(-1, 2200)[ROWS[10:13] % 500])
    assert counts["x"] == out.numel()


def test_an_index_out_of_bounds_raises():
    (result,), _ = recorded(lambda x: x.index_select(0, torch.tensor([0, -1])), x=X)
    with pytest.raises(shardinit.RecordingError, match="index -1 is out of bounds for size 1100"):
        result.read()
