"""What `orthogonal_` and `sparse_` promise beyond their elements' distribution."""

import math

import pytest
import torch
from scipy import stats

from shardinit import Key, Window, init
from shardinit.kernels.threads import one_thread
from tests.init.cases import KEY


@pytest.mark.parametrize("shape", [(40, 40), (60, 7), (7, 60), (5, 3, 4), (1, 1)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_orthogonal_is_orthogonal(shape, dtype, error):
    matrix = init.orthogonal_(torch.empty(shape, dtype=dtype), 2.0, key=KEY).flatten(1)
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    assert (gram - 4 * torch.eye(len(gram))).abs().max() < error


def test_orthogonal_prefers_no_direction():
    matrices = [init.orthogonal_(torch.empty(3, 3), key=Key(seed, "w")) for seed in range(400)]
    # On a sphere in three dimensions, each coordinate is uniform.
    assert stats.kstest([m[0, 0] for m in matrices], stats.uniform(-1, 2).cdf).pvalue > 1e-3


def test_orthogonal_ignores_the_thread_count_and_restores_it():
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(init.orthogonal_(torch.empty(600, 500), key=KEY))
            assert torch.get_num_threads() == threads
        with pytest.raises(KeyError, match="1"), one_thread():
            raise KeyError(torch.get_num_threads())
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_orthogonal_refuses_a_window_of_a_huge_matrix():
    with pytest.raises(ValueError, match=r"150000000 x 64 .* max_scratch_bytes"):
        init.orthogonal_(torch.empty(2, 64), key=KEY, window=Window((150_000_000, 64), (0, 0)))


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 8, 9, 255, 256, 257, 70_001])
@pytest.mark.parametrize("sparsity", [0.0, 0.1, 0.5, 0.99, 1.0])
def test_sparse_zeroes_as_many_in_each_column_as_torch(rows, sparsity):
    matrix = init.sparse_(torch.empty(rows, 5), sparsity, key=KEY)
    assert matrix.eq(0).sum(0).tolist() == [math.ceil(sparsity * rows)] * 5


@pytest.mark.parametrize("rows", [4, 5, 7, 8, 9])
def test_sparse_makes_every_set_of_rows_equally_likely(rows):
    zeros = init.sparse_(torch.empty(rows, 20_000), 0.4, key=KEY).eq(0)
    _, counts = (zeros * 2 ** torch.arange(rows)[:, None]).sum(0).unique(return_counts=True)
    assert len(counts) == math.comb(rows, math.ceil(0.4 * rows))
    assert stats.chisquare(counts).pvalue > 1e-4


@pytest.mark.parametrize("rows", [256, 257, 511, 2**20, 2**21 - 1])
def test_sparse_rows_are_not_correlated(rows):
    window = Window((rows, 4000), (0, 0))
    zeros = init.sparse_(torch.empty(200, 4000), 0.5, key=KEY, window=window).eq(0).float()
    sigmas = (zeros.corrcoef() + 1 / (rows - 1)).triu(1) * 4000**0.5
    assert sigmas.abs().max() < 5


def test_sparse_fills_a_window_of_a_huge_table_alone():
    def draw(offset, rows):
        window = Window((2**36, 64), (offset, 8))
        return init.sparse_(torch.empty(rows, 16), 0.25, key=KEY, window=window)

    assert torch.equal(draw(2**35, 20_000)[9000:], draw(2**35 + 9000, 11_000))
    assert draw(2**35, 20_000).eq(0).double().mean().item() == pytest.approx(0.25, abs=0.005)
