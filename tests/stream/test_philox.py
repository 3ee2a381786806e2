import numpy as np
import pytest
import torch
from scipy import stats

from shardinit import Key, Window, init
from shardinit.stream.philox import philox, words_at
from shardinit.stream.vectors import EXTREME_INDICES, KEY

# Counter, key and output, from Random123 by D. E. Shaw Research.
PUBLISHED = """\
00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1"""


def bits(count, key, window=None):
    return init.bits_(torch.empty(count, dtype=torch.int32), key=key, window=window)


@pytest.mark.parametrize("line", PUBLISHED.splitlines())
def test_the_published_answers_hold(line):
    numbers = [int(word, 16) for word in line.split()]
    counter = tuple(np.array([word], np.uint64) for word in numbers[:4])
    assert philox(counter, numbers[4] | numbers[5] << 32).tolist() == [numbers[6:]]


def test_the_words_are_those_of_torchs_stateless_generator():
    random = pytest.importorskip("torch.func._random")
    if torch.__version__ < "2.16" and not hasattr(random, "bits"):
        pytest.skip("needs torch.func._random.bits")
    for key in (Key(seed, "weight") for seed in range(8)):
        theirs = random.bits(random.key(key.value), (1003,), dtype=torch.int32)
        assert torch.equal(bits(1003, key), theirs)


def test_the_pinned_probes_reach_the_extreme_words():
    words = words_at(KEY.value, np.array(EXTREME_INDICES, np.uint64))
    assert words.tolist() == [0, 16, 4149, 2**32 - 1, 2**32 - 16, 2**32 - 3667]


def test_the_stream_does_not_repeat_where_an_index_could_wrap():
    starts = [0, 2**31, 2**32, 2**33, 2**34, 2**62]
    parts = [bits(64, KEY, Window([2**63 - 1], [start])) for start in starts]
    assert len(torch.cat(parts).unique()) == 64 * len(starts)


def test_neighbouring_keys_give_unrelated_words():
    keys = [Key(0, "a"), Key(1, "a"), Key(0, "b"), Key(0, "a#1"), Key(1, "1:a"), Key(11, ":a")]
    rows = np.stack([bits(2**16, key).numpy() for key in keys])
    assert np.abs(np.corrcoef(rows) - np.eye(len(keys))).max() < 4.5 / 2**8
    assert stats.chisquare(np.bincount(rows.view(np.uint8).ravel())).pvalue > 1e-3
